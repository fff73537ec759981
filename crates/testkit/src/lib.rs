//! A real API server and a simulated Azure for tests, the demo and the benchmark.

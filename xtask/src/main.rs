//! Chores: demo, test and bench.

fn main() {}

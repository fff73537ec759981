//! No input makes a parser panic, and what is printed reads back the same.
#![allow(clippy::unwrap_used, reason = "helpers fail a test as the test itself would")]

mod fuzz_config;
mod fuzz_disks;
mod fuzz_ids;
mod fuzz_machines;

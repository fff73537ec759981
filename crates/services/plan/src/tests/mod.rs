//! Each stage on its own, and golden plans of whole changes. `INSTA_UPDATE=always` rewrites those.
//!
//! Faults, races and restarts need the simulator, and are tested in the `control` crate.

mod adopt;
mod advance;
mod assign;
mod diff;
mod golden;
mod lint;
mod parse;
mod pools;
mod render;
mod review;
mod world;

//! Gives a release the layout in `apart.ld`.

use std::env::var;
use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=apart.ld");
    println!("cargo::rerun-if-env-changed=MOLD_PATH");
    // This target's default linker takes such a script. Of those that a user may choose, mold and gold do not.
    let has_own_linker = var("RUSTC_LINKER").is_ok()
        || var("MOLD_PATH").is_ok()
        || var("CARGO_ENCODED_RUSTFLAGS")?.contains("link");
    if var("PROFILE")? == "release"
        && var("TARGET")? == "x86_64-unknown-linux-gnu"
        && !has_own_linker
    {
        // Cargo follows this folder when a checkout moves, but not the source's.
        let script = var("OUT_DIR")? + "/apart.ld";
        std::fs::copy("apart.ld", &script)?;
        println!("cargo::rustc-link-arg-bins=-T{script}");
    }
    Ok(())
}

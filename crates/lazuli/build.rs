//! Links a release so that little of it is resident.

use std::env::var;
use std::error::Error;
use std::process::Command;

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
        // The loader reads every relocation, and unpacked they take 0.6 MiB.
        if var("HOST")? == var("TARGET")? && glibc_version() >= Some((2, 36)) {
            println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
        }
    }
    Ok(())
}

fn glibc_version() -> Option<(u32, u32)> {
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    let mut numbers =
        str::from_utf8(&output.stdout).ok()?.trim().strip_prefix("glibc ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

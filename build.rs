//! Builds the guest as a static binary, for the bridge to embed.
//!
//! A nested `cargo build` is the one way that also works under `cargo install --git`, which ignores `.cargo/config.toml`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/guest");
    println!("cargo::rerun-if-changed=Cargo.lock");
    if env::var_os("CARGO_FEATURE_HOST").is_none() {
        return;
    }
    let variable = |name| env::var(name).expect("cargo sets it");
    assert!(variable("CARGO_CFG_TARGET_OS") == "linux", "pier-bridge builds on Linux; elsewhere, use the Dockerfile");
    let (target, directory) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("guest"));
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--locked",
        "--bin=pier-guest",
        "--profile=guest",
        "--no-default-features",
        "--features=guest",
    ]);
    // With an explicit target, the flag stays away from proc macros, which cannot be static.
    cargo.args(["--target", &target]).arg("--target-dir").arg(&directory);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    // These describe the outer build. The last one would wait for its lock.
    for inherited in ["CARGO_FEATURE_HOST", "RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_BUILD_DIR"] {
        cargo.env_remove(inherited);
    }
    assert!(cargo.status().expect("cargo runs").success(), "the guest did not build; it needs a static libc");
    println!("cargo::rustc-env=PIER_GUEST_BINARY={}", directory.join(target).join("guest/pier-guest").display());
}

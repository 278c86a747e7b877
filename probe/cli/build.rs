//! Builds the library that `probe run` loads into llama.cpp, so that the command can hold a copy of it. Cargo cannot
//! yet make one crate wait for another's shared library, so this runs Cargo again.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo has not set {name}"))
}

fn main() {
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    // It lies beside the folders of the profiles, so that all of them share one build.
    let builds = out.ancestors().nth(4).unwrap_or(&out).join("preload");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--offline",
        "--profile",
        "preload",
        "--target",
        &target,
        "--manifest-path",
        "../llama/Cargo.toml",
    ]);
    cargo.arg("--target-dir").arg(&builds).env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CARGO_BUILD_BUILD_DIR");
    assert!(cargo.status().is_ok_and(|status| status.success()), "probe-llama could not be built");
    let library = builds.join(Path::new(&target)).join("preload/libprobe_llama.so");
    std::fs::copy(library, out.join("libprobe_llama.so")).expect("probe-llama has left no library");
    for source in ["../llama", "../core/src", "../core/Cargo.toml"] {
        println!("cargo::rerun-if-changed={source}");
    }
}

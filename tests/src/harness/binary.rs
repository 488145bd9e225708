//! Finds the `keelkv` binary.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// The binary that `KEELKV_BIN` names, or else the workspace's own, brought up to date once per process.
pub fn keelkv_binary() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| env::var_os("KEELKV_BIN").map_or_else(build, PathBuf::from))
}

/// Cargo does not build another package's binary for a test, so ask it to.
fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // With --workspace the features match those of `cargo test --workspace`, so no dependency is rebuilt.
    cargo.args([
        "build",
        "--quiet",
        "--workspace",
        "--bin=keelkv",
        "--message-format=json-render-diagnostics",
    ]);
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Some build scripts run again when these differ, and cargo set them for this package.
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    let output = cargo
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .output()
        .expect("run cargo");
    assert!(output.status.success(), "cargo could not build keelkv");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .find_map(|message| message.ok()?["executable"].as_str().map(PathBuf::from))
        .expect("cargo names the binary that it built")
}

//! The `keelkv` binary: the server, with redis-server's command line, and its tools.

mod client;
mod cluster;
mod completions;
mod dev;
mod local_path;

use std::process::ExitCode;

use clap::Parser;
use keelkv_server::config::Config;

#[global_allocator]
static ALLOCATOR: keelkv_server::Allocator = keelkv_server::Allocator;

const USAGE: &str = "\
Usage: keelkv [FILE] [--setting value ...]   run a server, as redis-server does
       keelkv dev [--help]                   run a cluster on this machine
       keelkv cluster VERB [--help]          work on a running cluster
       keelkv completions SHELL              print completions for a shell
       keelkv --version";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("keelkv: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<()> {
    let args = std::env::args_os().skip(1).map(|arg| arg.into_string());
    let args: Vec<String> =
        args.collect::<Result<_, _>>().map_err(|arg| anyhow::anyhow!("{arg:?} is not UTF-8"))?;
    match args.first().map(String::as_str) {
        Some("-h" | "--help") => println!("{USAGE}"),
        Some("-v" | "--version") => println!("keelkv {}", keelkv_server::VERSION),
        Some("dev") => dev::run(dev::Options::parse_from(&args))?,
        Some("cluster") => cluster::run(cluster::Options::parse_from(&args))?,
        Some("completions") => completions::run(completions::Options::parse_from(&args))?,
        _ => keelkv_server::run(Config::from_args(&args)?)?,
    }
    Ok(())
}

//! `keelkv completions SHELL`.

use std::io::{self, Write};

use clap::{Arg, Command, CommandFactory, Parser};
use clap_complete::Shell;
use keelkv_server::config::{Known, SETTINGS};

use crate::{cluster, dev};

/// Prints completions for a shell, as in `source <(keelkv completions bash)`.
#[derive(Parser)]
#[command(name = "keelkv completions", bin_name = "keelkv completions")]
pub struct Options {
    shell: Shell,
}

pub fn run(options: Options) -> io::Result<()> {
    let flag = |name| Arg::new(name).long(name).value_name("VALUE");
    let settings = SETTINGS.iter().map(|setting| flag(setting.names[0]).help(setting.doc.trim()));
    let tools = [
        ("dev", dev::Options::command()),
        ("cluster", cluster::Options::command()),
        ("completions", Options::command()),
    ];
    // The config file is left out: zsh would take a tool's name for it.
    let mut command = Command::new("keelkv")
        .version(keelkv_server::VERSION)
        .disable_help_subcommand(true)
        .args(settings.chain(Known::directives().map(flag)))
        .subcommands(tools.map(|(name, tool)| tool.name(name).bin_name(format!("keelkv {name}"))));
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "keelkv", &mut script);
    io::stdout().write_all(&script)
}

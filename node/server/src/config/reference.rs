//! Checks that docs/settings.md is what the settings table gives.

use std::fmt::Write;
use std::{env, fs};

use super::inert::Inert;
use super::{SETTINGS, Setting};

const INTRODUCTION: &str = "\
# Settings

<!-- Generated: UPDATE_DOCS=1 cargo test -p keelkv-server --lib reference -->

Give a setting as a flag, as a line of the [config file](configuration.md), or with `CONFIG SET` if
it is live. In a size, `k`, `m` and `g` are powers of 1,000, and `kb`, `mb` and `gb` of 1,024.

| Setting | Default | Live | What it does |
|---|---|---|---|
";

fn quoted(names: &[&str]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn reference() -> String {
    let mut page = INTRODUCTION.to_owned();
    for Setting { names, default, doc, live, .. } in SETTINGS {
        let default = if default.is_empty() { String::new() } else { quoted(&[default]) };
        let live = if *live { "yes" } else { "" };
        writeln!(page, "| {} | {default} | {live} |{doc} |", quoted(names)).unwrap();
    }
    for (is_tuning, heading) in [
        (
            true,
            "Without effect\n\nThese tune parts of Redis or Valkey that keelkv does not have. Each is accepted, and named once in the log.",
        ),
        (
            false,
            "Not supported\n\nThese are accepted with their default value. Any other is an error.",
        ),
    ] {
        let names: Vec<_> = Inert::all()
            .filter(|inert| inert.is_tuning == is_tuning)
            .flat_map(Inert::names)
            .collect();
        let lines: Vec<_> = names.chunks(3).map(quoted).collect();
        writeln!(page, "\n## {heading}\n\n{}.", lines.join(",\n")).unwrap();
    }
    page
}

#[test]
fn the_reference_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, reference()).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap() == reference();
    assert!(is_current, "run UPDATE_DOCS=1 cargo test -p keelkv-server --lib reference");
}

#[test]
fn no_setting_is_declared_twice() {
    let active = SETTINGS.iter().flat_map(|setting| setting.names.iter().copied());
    let mut names: Vec<_> = active.chain(Inert::all().flat_map(Inert::names)).collect();
    names.sort_unstable();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

//! What must hold for any input to a parser. Each check says whether the input was accepted.

use std::sync::{Arc, LazyLock};

use keelkv_engine::{Clock, CommandTable, Engine};
use keelkv_persist::disk::Disk;
use keelkv_persist::dump::{read_value, value_payload, with_footer};
use keelkv_persist::manifest::Manifest;
use keelkv_persist::rdb::{ReadError, Splitter, Version};
use keelkv_replication::{Log, Names, Policy, Storage};
use keelkv_types::{Item, Limits};
use keelkv_wire::{RequestLimits, Requests, Scanner};
use tokio::runtime::{Builder, Runtime};

/// Whatever loads can be saved, and loads again.
fn check_item(item: &Item) {
    let payload = value_payload(item, true);
    let copy = read_value(&payload, item.key(), &Limits::DEFAULT).expect("our own payload loads");
    assert_eq!(value_payload(&copy, false).len(), value_payload(item, false).len());
}

pub fn rdb(file: &[u8]) -> bool {
    let read = || {
        let mut splitter = Splitter::new(file)?;
        while let Some(block) = splitter.next_block()? {
            block.items(&Limits::DEFAULT, |_, item| {
                check_item(&item);
                Ok(())
            })?;
        }
        Ok::<_, ReadError>(())
    };
    read().is_ok()
}

/// The input is a payload without its checksum, which no fuzzer would guess.
pub fn restore(input: &[u8]) -> bool {
    let Some((records, version)) = input.split_last_chunk() else { return false };
    let payload = with_footer(records.into(), Version(u16::from_le_bytes(*version)));
    read_value(&payload, b"key", &Limits::DEFAULT).inspect(check_item).is_ok()
}

/// The input is a single-file AOF, and also a manifest.
pub fn aof(file: &[u8]) -> bool {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().build().unwrap());
    if let Ok(manifest) = Manifest::parse(file) {
        assert_eq!(Manifest::parse(manifest.to_string().as_bytes()).unwrap(), manifest);
    }
    let (folder, log) = (tempfile::tempdir().unwrap(), Arc::new(Log::default()));
    let path = folder.path().join("aof");
    std::fs::write(&path, file).unwrap();
    let commands = CommandTable::new(keelkv_commands::FAMILIES.iter().copied().flatten());
    let engine = Arc::new(Engine::new(commands, log.clone(), Clock::System, 16, false));
    let names = Names {
        folder: folder.path().into(),
        dump: "dump".into(),
        aof_folder: "parts".into(),
        aof: "aof".into(),
        port: 0,
    };
    let policy = Policy { cut_torn_tail: true, ..Policy::default() };
    let opened = Storage::new(engine, log, names, policy, Disk::default())
        .open(RUNTIME.handle().clone(), false);
    assert!(std::fs::read(path).unwrap() == file, "with the AOF off, a load changes no file");
    opened.is_ok()
}

/// The requests in some input do not depend on how it arrives.
pub fn resp(input: &[u8]) -> bool {
    let whole = scan(input, input.len().max(1));
    assert_eq!(scan(input, 1 + input.len() % 5), whole);
    whole.1
}

fn scan(input: &[u8], step: usize) -> (Vec<Vec<Vec<u8>>>, bool) {
    let (mut scanner, mut found) = (Scanner::default(), Vec::new());
    let (mut start, mut end) = (0, 0);
    loop {
        let mut requests = Requests::default();
        scanner.scan(&input[start..end], RequestLimits::LOG, 3, &mut requests);
        let words = |span: &keelkv_wire::Span| {
            requests.args[span.args.clone()].iter().map(|word| word.to_vec()).collect()
        };
        found.extend(requests.spans.iter().map(words));
        match requests.spans.last() {
            Some(last) => start += last.bytes.end,
            None if requests.error.is_some() || end == input.len() => {
                return (found, requests.error.is_none());
            }
            None => end = input.len().min(end + step),
        }
    }
}

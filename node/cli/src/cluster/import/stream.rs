//! Reads a source's replication stream, and records which keys it changes.

use std::collections::HashSet;
use std::fs::File;
use std::io::Seek;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use keelkv_engine::{DbId, Engine};
use keelkv_persist::rdb::Splitter;
use keelkv_wire::{RequestLimits, Requests, Scanner};
use tokio::sync::oneshot;

use crate::client::Client;
use crate::cluster::feed;

const ACK_PERIOD: Duration = Duration::from_millis(200);

pub type DbKey = (DbId, Vec<u8>);

#[derive(Default)]
pub struct Changes {
    pub replication_id: String,
    /// How far the stream has been read.
    pub offset: u64,
    /// The keys that have changed since they were copied.
    pub keys: HashSet<DbKey>,
}

#[derive(Clone, Default)]
pub struct SharedChanges(Arc<Mutex<Changes>>);

impl SharedChanges {
    pub fn lock(&self) -> MutexGuard<'_, Changes> {
        self.0.lock().expect("no holder panics")
    }
}

/// Sends the snapshot to `saved`, and then records the stream in `changes` until that fails.
pub async fn follow_stream(
    mut link: Client,
    engine: Arc<Engine>,
    changes: SharedChanges,
    saved: oneshot::Sender<File>,
) -> Result<()> {
    let (replication_id, mut offset) = feed::request_snapshot(&mut link).await?;
    changes.lock().replication_id = replication_id;
    let mut file = tempfile::tempfile()?;
    feed::receive_snapshot(&mut link, &mut file).await?;
    let mut parser = CommandParser { engine, db: read_stream_database(&mut file)? };
    saved.send(file).ok();
    let (mut scanner, mut acks) = (Scanner::default(), tokio::time::interval(ACK_PERIOD));
    loop {
        let mut requests = Requests::default();
        scanner.scan(&link.input, RequestLimits::LOG, usize::MAX, &mut requests);
        ensure!(requests.error.is_none(), "its stream is malformed");
        let used = requests.spans.last().map_or(0, |span| span.bytes.end);
        offset += used as u64;
        {
            let mut changes = changes.lock();
            for span in requests.spans.iter().filter(|span| !span.args.is_empty()) {
                parser.add_changed_keys(&requests.args[span.args.clone()], &mut changes.keys)?;
            }
            changes.offset = offset;
        }
        link.input.drain(..used);
        tokio::select! {
            read = link.read_more() => read?,
            _ = acks.tick() => link.send(&["REPLCONF", "ACK", &offset.to_string()]).await?,
        }
    }
}

/// Returns the database that is selected where the stream begins. A replica passes on its
/// primary's stream as it is, so no SELECT need come first.
fn read_stream_database(snapshot: &mut File) -> Result<Option<DbId>> {
    snapshot.rewind()?;
    let mut splitter = Splitter::new(snapshot)?;
    // The aux fields come first. An error further on is reported when the snapshot is verified.
    splitter.next_block().ok();
    Ok(splitter.preamble.aux("repl-stream-db").and_then(|number| number.parse().ok()))
}

struct CommandParser {
    engine: Arc<Engine>,
    db: Option<DbId>,
}

impl CommandParser {
    /// Fails for any command that may change a key which it does not name.
    fn add_changed_keys(&mut self, request: &[&[u8]], keys: &mut HashSet<DbKey>) -> Result<()> {
        let name = request[0].escape_ascii();
        let other_db = match (request[0].to_ascii_lowercase().as_slice(), request) {
            (b"select", [_, number]) => {
                self.db = Some(parse_database(number)?);
                return Ok(());
            }
            // Functions are copied at the cut-over. The others change no data.
            (
                b"ping" | b"replconf" | b"multi" | b"exec" | b"publish" | b"spublish" | b"script"
                | b"function",
                _,
            ) => return Ok(()),
            (b"eval" | b"evalsha" | b"fcall", _) => {
                bail!("it replicated {name} instead of the script's effects")
            }
            (b"move", [_, _, number]) => Some(number),
            (b"copy", [_, _, _, options @ ..]) => {
                let index = options.iter().rposition(|word| word.eq_ignore_ascii_case(b"DB"));
                index.and_then(|index| options.get(index + 1))
            }
            _ => None,
        };
        let other_db = other_db.map(|number| parse_database(number)).transpose()?;
        let command = self.engine.commands.find(request);
        let command = command
            .filter(|command| command.spec.arity.allows(request.len()))
            .with_context(|| format!("it ran {name}, which keelkv does not know"))?;
        let db = self.db.context("its snapshot has no repl-stream-db, and its stream no SELECT")?;
        let mut has_keys = false;
        command.spec.for_each_key(request, |index, _| {
            has_keys = true;
            keys.extend([db].into_iter().chain(other_db).map(|db| (db, request[index].to_vec())));
        });
        ensure!(has_keys, "it ran {name}, which does not name the keys that it changes");
        Ok(())
    }
}

fn parse_database(number: &[u8]) -> Result<DbId> {
    let db = str::from_utf8(number).ok().and_then(|number| number.parse().ok());
    db.with_context(|| format!("it used the invalid database {}", number.escape_ascii()))
}

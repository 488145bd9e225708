//! Applies another log, a primary's or an AOF's, and copies it to this node's byte for byte.

use std::sync::Arc;

use keelkv_engine::{Client, Engine, Error, Origin, Session, Settings, WINDOW};
use keelkv_wire::{ProtocolError, Reply, RequestLimits, Requests, Scanner};

use crate::{History, Log};

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("it is not a command: {0}")]
    Malformed(#[from] ProtocolError),
    /// Going on without it would give other data than the log's writer had.
    #[error("{0}")]
    Unknown(String),
    /// With `is_partial`, other commands of its transaction have changed the data, and are not in the log.
    #[error("{record} failed: {reason}")]
    Failed { record: String, reason: String, is_partial: bool },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Fed {
    /// How much of the input has been used. If 0 without a stall, more input is needed.
    pub bytes: usize,
    /// The next command has to wait for a lock; see [`Engine::before_retry`].
    pub stalled: bool,
}

pub struct Replay {
    engine: Arc<Engine>,
    log: Arc<Log>,
    session: Session,
    scanner: Scanner,
    reply: Reply,
    /// The commands of a transaction whose EXEC has not come. They are not in the log yet.
    open_unit: Vec<u8>,
    /// The error of the command at which the last batch stopped.
    failure: Option<ReplayError>,
    is_from_primary: bool,
}

/// The most bytes of a command's name or first argument that an error shows.
const MAX_SHOWN_BYTES: usize = 100;

impl Replay {
    /// Goes on from where `log` ends.
    pub fn new(engine: Arc<Engine>, log: Arc<Log>) -> Self {
        let mut session = Session::new(Arc::default(), Origin::Log);
        session.db = log.point().db.min(engine.databases() - 1);
        Self {
            engine,
            log,
            session,
            scanner: Scanner::default(),
            reply: Reply::default(),
            open_unit: Vec::new(),
            failure: None,
            is_from_primary: false,
        }
    }

    /// Runs the commands in the name of the link to a primary, which MONITOR and the slow log show.
    pub fn by(mut self, client: Arc<Client>) -> Self {
        (self.session.client, self.is_from_primary) = (client, true);
        self
    }

    /// How many of the bytes fed belong to a transaction that has not ended.
    pub fn open_bytes(&self) -> usize {
        self.open_unit.len()
    }

    /// Applies one batch of the whole commands at the start of `input`. An error concerns the
    /// command at the very start, which is not in the log, and ends the replay.
    pub fn feed(&mut self, input: &[u8]) -> Result<Fed, ReplayError> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let mut requests = Requests::with_capacity(WINDOW);
        self.scanner.scan(input, RequestLimits::LOG, WINDOW, &mut requests);
        let Some(first) = requests.spans.first() else {
            return requests.error.map_or(Ok(Fed::default()), |error| Err(error.into()));
        };
        let request = &requests.args[first.args.clone()];
        if let Some((reign, id)) = History::parse_reign_record(request) {
            self.log.append_reign(reign, id, &input[first.bytes.clone()]);
            return Ok(Fed { bytes: first.bytes.end, stalled: false });
        }
        check(&self.engine, request)?;
        let ordinary = requests.spans.iter().take_while(|span| {
            let request = &requests.args[span.args.clone()];
            History::parse_reign_record(request).is_none() && check(&self.engine, request).is_ok()
        });
        requests.spans.truncate(ordinary.count());

        let (engine, is_from_primary) = (&self.engine, self.is_from_primary);
        let (open_unit, failure) = (&mut self.open_unit, &mut self.failure);
        let mut batch = self.engine.batch(&mut self.session, &mut self.reply);
        let progress = batch.run_each(input, &requests, |batch, index| {
            let span = &requests.spans[index];
            batch.reply().bytes.clear();
            if let Some(error) = batch.session().log_error.take() {
                let error = describe_failure(&requests.args[span.args.clone()], &error);
                let Settings { replica_skips_errors, load_skips_errors, .. } = *engine.settings().as_ref();
                if if is_from_primary { replica_skips_errors } else { load_skips_errors } {
                    tracing::warn!(%error, "Skipped a logged command, as propagation-error-behavior says");
                } else {
                    *failure = Some(error);
                    return batch.session().closing = true;
                }
            }
            let (bytes, db) = (&input[span.bytes.clone()], batch.session().db);
            match requests.args[span.args.clone()] {
                [name] if name.eq_ignore_ascii_case(b"EXEC") => {
                    batch.relay(open_unit, db);
                    batch.relay(bytes, db);
                    *open_unit = Vec::new();
                }
                [name] if name.eq_ignore_ascii_case(b"MULTI") => open_unit.extend_from_slice(bytes),
                _ if !open_unit.is_empty() => open_unit.extend_from_slice(bytes),
                _ => batch.relay(bytes, db),
            }
        });
        batch.finish();
        self.session.deferred.clear();
        let applied_count = progress.requests - usize::from(self.failure.is_some());
        let bytes = requests.spans[..applied_count].last().map_or(0, |span| span.bytes.end);
        match self.failure.take_if(|_| bytes == 0) {
            Some(failure) => Err(failure),
            None => Ok(Fed { bytes, stalled: progress.stalled }),
        }
    }
}

fn describe_failure(request: &[&[u8]], error: &Error) -> ReplayError {
    let show = |word: &&[u8]| word[..word.len().min(MAX_SHOWN_BYTES)].escape_ascii().to_string();
    // A script's commands may also have run before its error.
    let is_compound = |name: &&str| request[0].eq_ignore_ascii_case(name.as_bytes());
    let is_partial = ["EXEC", "EVAL", "EVALSHA", "FCALL"].iter().any(is_compound);
    let record = Vec::from_iter(request.iter().take(2).map(show)).join(" ");
    ReplayError::Failed { record, reason: error.text().escape_ascii().to_string(), is_partial }
}

fn check(engine: &Engine, request: &[&[u8]]) -> Result<(), ReplayError> {
    if request.is_empty() {
        return Ok(());
    }
    let Some(command) = engine.commands.find(request) else {
        return Err(ReplayError::Unknown(format!(
            "unknown command '{}'",
            request[0].escape_ascii()
        )));
    };
    if let ("select", [_, number]) = (command.spec.name, request) {
        let db = str::from_utf8(number).ok().and_then(|number| number.parse::<u16>().ok());
        if db.is_none_or(|db| db >= engine.databases()) {
            let number = number.escape_ascii();
            return Err(ReplayError::Unknown(format!(
                "it uses database {number}, which this node does not have"
            )));
        }
    }
    Ok(())
}

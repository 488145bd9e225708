//! The latest commands that took long.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::shown_arguments;
use crate::{Client, Labels};

#[derive(Clone, Copy, Debug)]
pub struct SlowlogSettings {
    /// `None` logs nothing.
    pub threshold_micros: Option<u64>,
    pub max_entries: usize,
    pub max_arguments: usize,
    pub max_argument_bytes: usize,
}

impl Default for SlowlogSettings {
    fn default() -> Self {
        Self {
            threshold_micros: Some(10_000),
            max_entries: 128,
            max_arguments: 32,
            max_argument_bytes: 128,
        }
    }
}

pub struct SlowCommand {
    pub id: u64,
    pub unix_seconds: i64,
    pub micros: u64,
    pub request: Vec<Vec<u8>>,
    pub address: String,
    pub client_name: String,
}

#[derive(Default)]
pub struct Slowlog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    newest_first: VecDeque<Arc<SlowCommand>>,
    next_id: u64,
}

impl Slowlog {
    pub fn latest(&self, count: usize) -> Vec<Arc<SlowCommand>> {
        self.0.lock().newest_first.iter().take(count).cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.0.lock().newest_first.len()
    }

    pub fn clear(&self) {
        self.0.lock().newest_first.clear();
    }

    pub(crate) fn record(
        &self,
        settings: &SlowlogSettings,
        client: &Client,
        request: &[&[u8]],
        unix_seconds: i64,
        micros: u64,
    ) {
        let (address, client_name) = (
            client.endpoints.remote.clone(),
            Labels::truncate(&client.labels.lock().name, Labels::MAX_LOGGED_BYTES).to_owned(),
        );
        let request = abridge(request, settings);
        let Entries { newest_first, next_id } = &mut *self.0.lock();
        newest_first.push_front(Arc::new(SlowCommand {
            id: *next_id,
            unix_seconds,
            micros,
            request,
            address,
            client_name,
        }));
        newest_first.truncate(settings.max_entries);
        *next_id += 1;
    }
}

fn abridge(request: &[&[u8]], settings: &SlowlogSettings) -> Vec<Vec<u8>> {
    let too_many = request.len() > settings.max_arguments;
    let kept = if too_many { settings.max_arguments - 1 } else { request.len() };
    let clip = |argument: &[u8]| match argument.split_at_checked(settings.max_argument_bytes) {
        Some((start, rest @ [_, ..])) => {
            [start, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
        }
        _ => argument.to_vec(),
    };
    let rest =
        too_many.then(|| format!("... ({} more arguments)", request.len() - kept).into_bytes());
    shown_arguments(&request[..kept]).into_iter().map(clip).chain(rest).collect()
}

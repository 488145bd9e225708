//! Runs the files under `tests/transcripts` in this process, on a clock that only they move.
//!
//! ```text
//! # a comment
//! > SET k "a b"      a request, with the reply on the next line
//! +OK
//! log: SET k "a b"   optional: what the request added to the log; a lone `log:` for nothing
//! b> BLPOP q 0       a request from another client; it gets no reply yet
//! > RPUSH q x
//! :1
//! b< ["q", "x"]      what another client received meanwhile
//! >~ SMEMBERS s      the order of the reply's elements does not count
//! >= HGETALL h       nor that of its pairs
//! >? SPOP s          only the reply's type counts
//! >! PTTL k          the reply is written by hand, since it depends on the clock
//! @sleep 1500        milliseconds pass
//! ```
//!
//! The clock starts at [`local::START_MS`]. At the end of each file its log is replayed into an
//! empty node at a later time, which has to end up with the same data.
//!
//! `TRANSCRIPT=hash/` runs only the files whose path has that in it. With `RECORD` set to the path
//! of a redis-server too, those files' replies are first rewritten from what that server says.

mod local;
mod real;
mod render;

use std::path::{Path, PathBuf};
use std::{env, fs};

use keelkv_wire::inline::split_words;

use local::Local;
use real::Real;

trait Server {
    fn send(&mut self, client: &str, request: &[Vec<u8>]);
    fn sleep(&mut self, millis: u64);
    /// What each client has received since the last call.
    fn received(&mut self) -> Vec<(String, Vec<u8>)>;
    /// What the log has gained since the last call, if that can be told.
    fn logged(&mut self) -> Option<Vec<u8>>;
}

/// The transcript with the replies that `server` gives.
fn play(transcript: &str, server: &mut impl Server, recording: bool) -> String {
    let mut lines = transcript.lines().peekable();
    let mut out: Vec<String> = Vec::new();
    while let Some(line) = lines.next() {
        out.push(line.into());
        let (mut sender, mut mode) = ("", "");
        if let Some(millis) = line.strip_prefix("@sleep ") {
            server.sleep(millis.parse().expect("milliseconds"));
        } else if let Some(request) = parse_request(line) {
            (sender, mode) = (request.0, request.1);
            server.send(sender, &split_words(request.2.as_bytes()).expect("balanced quotes"));
        } else {
            assert!(is_blank_or_comment(line), "{line:?} follows no request");
            continue;
        }
        let is_reply = |line: &&str| {
            !is_blank_or_comment(line) && !line.starts_with('@') && parse_request(line).is_none()
        };
        let (log, replies): (Vec<_>, Vec<_>) = std::iter::from_fn(|| lines.next_if(is_reply))
            .partition(|line| line.starts_with("log:"));
        let mut received = server.received();
        received.sort_by_key(|(client, _)| client != sender);
        if recording && mode == "!" {
            out.extend(replies.iter().map(|line| line.to_string()));
            received.clear();
        }
        for (client, bytes) in received {
            let (prefix, mode) = if client == sender && !line.starts_with('@') {
                (String::new(), mode)
            } else {
                (format!("{client}< "), "")
            };
            out.extend(
                render::replies(&bytes, mode).into_iter().map(|reply| format!("{prefix}{reply}")),
            );
        }
        match server.logged().filter(|_| !log.is_empty()) {
            Some(bytes) => out.extend(render::log(&bytes)),
            None => out.extend(log.iter().map(|line| line.to_string())),
        }
    }
    out.join("\n") + "\n"
}

fn is_blank_or_comment(line: &str) -> bool {
    line.is_empty() || line == "#" || line.starts_with("# ")
}

/// The client, the mode and the words of a request line.
pub fn parse_request(line: &str) -> Option<(&str, &str, &str)> {
    let (prompt, words) = line.split_once(' ')?;
    let (client, mode) = prompt.split_once('>')?;
    let valid =
        client.chars().all(char::is_alphanumeric) && ["", "~", "=", "?", "!"].contains(&mode);
    valid.then_some((client, mode, words))
}

fn check(path: &Path) -> Result<(), String> {
    let mut expected = fs::read_to_string(path).expect("a readable transcript");
    if let Some(program) = env::var_os("RECORD") {
        expected = play(&expected, &mut Real::start(program), true);
        fs::write(path, &expected).expect("a writable transcript");
    }
    let mut node = Local::new();
    let actual = play(&expected, &mut node, false);
    let (expected, actual): (Vec<_>, Vec<_>) =
        (expected.lines().collect(), actual.lines().collect());
    if let Some(index) = (0..expected.len().max(actual.len()))
        .find(|&index| expected.get(index) != actual.get(index))
    {
        let request =
            expected.iter().take(index).rfind(|line| parse_request(line).is_some()).unwrap_or(&"");
        let [expected, actual] =
            [&expected, &actual].map(|lines| lines.get(index).copied().unwrap_or("(the end)"));
        return Err(format!(
            "line {}: {request}\n  expected {expected}\n  got      {actual}",
            index + 1
        ));
    }
    node.check_replay()
}

/// Every transcript's path, in order.
pub fn files() -> Vec<PathBuf> {
    let list = |folder: PathBuf| {
        fs::read_dir(folder).expect("a folder").map(|entry| entry.expect("an entry").path())
    };
    let mut files: Vec<_> =
        list(Path::new(env!("CARGO_MANIFEST_DIR")).join("transcripts")).flat_map(list).collect();
    files.sort();
    files
}

#[test]
fn transcripts_hold() {
    let filter = env::var("TRANSCRIPT").unwrap_or_default();
    let files: Vec<_> =
        files().into_iter().filter(|path| path.to_string_lossy().contains(&filter)).collect();
    assert!(!files.is_empty(), "no transcript matches {filter:?}");
    let failure = |path: &PathBuf| Some(format!("{}: {}", path.display(), check(path).err()?));
    let failures: Vec<_> = files.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

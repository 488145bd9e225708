//! Where log lines go, which, and in what format.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use parking_lot::Mutex;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Format, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

use crate::config::{Config, LogFormat, LogLevel};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static FORMAT: Mutex<LogFormat> = Mutex::new(LogFormat::Text);

pub fn start(config: &Config) -> anyhow::Result<()> {
    let writer = if config.logfile.is_empty() {
        BoxMakeWriter::new(io::stdout)
    } else {
        let file = LogFile::open(config.logfile.clone().into());
        BoxMakeWriter::new(Arc::new(
            file.with_context(|| format!("cannot open the log file {}", config.logfile))?,
        ))
    };
    let colours = config.logfile.is_empty() && io::stdout().is_terminal();
    let (filter, handle) = reload::Layer::new(targets(config.loglevel));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .log_internal_errors(false)
        .event_format(Lines { text: Format::default().with_ansi(colours).with_target(false) });
    tracing_subscriber::registry().with(filter).with(lines).try_init()?;
    FILTER.get_or_init(|| handle);
    configure(config);
    Ok(())
}

pub fn configure(config: &Config) {
    *FORMAT.lock() = config.log_format;
    if let Some(filter) = FILTER.get() {
        let targets = targets(config.loglevel);
        filter.reload(targets).expect("the subscriber lasts as long as the process");
    }
}

/// Appends to the file that is at `path` now, so that a rotation may rename or delete it without a signal.
struct LogFile {
    path: PathBuf,
    /// Stays open, so that logging works when the process has no free file descriptor.
    file: Mutex<File>,
}

impl LogFile {
    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: Mutex::new(open_for_append(&path)?), path })
    }
}

fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

impl Write for &LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut file = self.file.lock();
        let get_inode = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        // If `path` cannot be opened, the line goes to the previous file.
        if fs::metadata(&self.path).map(get_inode).ok() != file.metadata().map(get_inode).ok()
            && let Ok(reopened) = open_for_append(&self.path)
        {
            *file = reopened;
        }
        file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Libraries get to say only what is wrong.
fn targets(level: LogLevel) -> Targets {
    let own = match level {
        LogLevel::Debug => Level::TRACE,
        LogLevel::Verbose => Level::DEBUG,
        LogLevel::Notice => Level::INFO,
        LogLevel::Warning => Level::WARN,
        LogLevel::Nothing => return Targets::new(),
    };
    Targets::new().with_target("keelkv", own).with_default(Level::WARN)
}

/// Writes each event as one line, whatever text it carries.
struct Lines {
    text: Format,
}

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        cx: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let format = *FORMAT.lock();
        match format {
            LogFormat::Text => {
                let mut line = String::new();
                self.text.format_event(cx, Writer::new(&mut line), event)?;
                writeln!(out, "{}", line.trim_end().replace('\n', r"\n").replace('\r', r"\r"))
            }
            LogFormat::Json => {
                let pairs =
                    Pairs::of(event)?.join(",", |name, value| format!("\"{name}\":{value}"));
                writeln!(out, "{{{pairs}}}")
            }
            LogFormat::Logfmt => {
                let is_word = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
                let pairs = Pairs::of(event)?.join(" ", |name, value| match value.as_str() {
                    Some(word) if is_word(word) => format!("{name}={word}"),
                    _ => format!("{name}={value}"),
                });
                writeln!(out, "{pairs}")
            }
        }
    }
}

/// An event's fields, after those that every line has.
struct Pairs(Vec<(&'static str, Value)>);

impl Pairs {
    fn of(event: &Event<'_>) -> Result<Self, fmt::Error> {
        let mut time = String::new();
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        let level = match *event.metadata().level() {
            Level::TRACE => "debug",
            Level::DEBUG => "verbose",
            Level::INFO => "notice",
            _ => "warning",
        };
        let pid = std::process::id().into();
        let mut pairs =
            Self(vec![("pid", pid), ("timestamp", time.into()), ("level", level.into())]);
        event.record(&mut pairs);
        Ok(pairs)
    }

    fn join(&self, separator: &str, show: impl Fn(&str, &Value) -> String) -> String {
        Vec::from_iter(self.0.iter().map(|(name, value)| show(name, value))).join(separator)
    }
}

impl Visit for Pairs {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.push((field.name(), format!("{value:?}").into()));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.push((field.name(), value.into()));
    }
}

#[test]
fn text_cannot_forge_a_line_or_a_field() {
    let line_in = |format| {
        *FORMAT.lock() = format;
        let file = tempfile::NamedTempFile::new().unwrap();
        let lines = Lines { text: Format::default().with_ansi(false).with_target(false) };
        let log = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).event_format(lines);
        let text = "a\" b=c\nforged";
        tracing::subscriber::with_default(log.finish(), || tracing::warn!(%text, n = 1, "{text}"));
        let line = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(line.lines().count(), 1, "{line}");
        line
    };
    assert!(line_in(LogFormat::Text).contains(r#"WARN a" b=c\nforged "#));
    let pairs = r#" level=warning message="a\" b=c\nforged" text="a\" b=c\nforged" n=1"#;
    assert!(line_in(LogFormat::Logfmt).contains(pairs));
    let object: Value = serde_json::from_str(&line_in(LogFormat::Json)).unwrap();
    assert_eq!((&object["message"], &object["n"]), (&"a\" b=c\nforged".into(), &1.into()));
}

//! A client as a line of CLIENT LIST.

use keelkv_wire::Protocol;

use super::{Client, ClientKind, Labels};
use crate::{Engine, Mode, Topic};

impl Client {
    /// Appends its line.
    pub fn describe(&self, engine: &Engine, out: &mut String) {
        self.describe_as(engine, self.is_waiting(), usize::MAX, out);
    }

    /// Whoever serves a blocked client holds the lock that says whether it is waiting.
    ///
    /// Parsers expect the fields about Redis's own buffers. Those that have no counterpart are 0.
    pub(crate) fn describe_as(
        &self,
        engine: &Engine,
        is_waiting: bool,
        max_label_bytes: usize,
        out: &mut String,
    ) {
        let (status, traffic) = (self.status(), &self.traffic);
        let (flags, memory, protocol) =
            (self.flags(is_waiting), self.memory_bytes(), self.protocol());
        let [channels, patterns, shard_channels] =
            Topic::ALL.map(|topic| self.subscription_count(topic));
        let (output, tracks) = (self.output_bytes(), status.mode.contains(Mode::TRACKING));
        let queued = if status.mode.contains(Mode::TRANSACTION) {
            status.queued_commands as i64
        } else {
            -1
        };
        let labels = self.labels.lock();
        out.reserve(400);
        let mut line = Line(out);
        line.number("id=", self.id);
        line.text(" addr=", &self.endpoints.remote);
        line.text(" laddr=", &self.endpoints.local);
        line.number(" fd=", self.endpoints.descriptor.unwrap_or(-1));
        line.text(" name=", Labels::truncate(&labels.name, max_label_bytes));
        line.number(" age=", self.age().as_secs());
        line.number(" idle=", self.idle(engine.clock.now()).as_secs());
        line.text(" flags=", &flags);
        line.number(" db=", status.db);
        line.number(" sub=", channels);
        line.number(" psub=", patterns);
        line.number(" ssub=", shard_channels);
        line.number(" multi=", queued);
        line.number(" watch=", status.watched_keys);
        line.number(" qbuf=", traffic.pending_input.get());
        line.number(" qbuf-free=", 0);
        line.number(" argv-mem=", 0);
        line.number(" multi-mem=", self.queued_bytes.get());
        line.number(" rbs=", 0);
        line.number(" rbp=", 0);
        line.number(" obl=", 0);
        line.number(" oll=", 0);
        line.number(" omem=", output);
        line.number(" tot-mem=", memory);
        line.text(" events=", if output > 0 { "rw" } else { "r" });
        line.text(" cmd=", status.latest.map_or("NULL", |(_, id)| &engine.commands.by_id(id).name));
        line.text(" user=", &labels.user);
        line.number(" redir=", if tracks { status.redirect.unwrap_or(0) as i64 } else { -1 });
        line.number(" resp=", if protocol == Protocol::Resp3 { 3 } else { 2 });
        line.text(" lib-name=", Labels::truncate(&labels.library, max_label_bytes));
        line.text(" lib-ver=", Labels::truncate(&labels.library_version, max_label_bytes));
        line.number(" tot-net-in=", traffic.received.get());
        line.number(" tot-net-out=", traffic.sent.get());
        line.number(" tot-cmds=", status.commands);
        out.push('\n');
    }

    fn flags(&self, is_waiting: bool) -> String {
        let (kind, status) = (self.kind(), self.status());
        let all = [
            ('O', status.mode.contains(Mode::MONITOR)),
            ('S', kind == ClientKind::Replica),
            ('M', kind == ClientKind::Primary),
            ('P', kind == ClientKind::PubSub),
            ('x', status.mode.contains(Mode::TRANSACTION)),
            ('b', is_waiting),
            ('t', status.mode.contains(Mode::TRACKING)),
            ('B', status.mode.contains(Mode::BROADCAST)),
            ('r', status.reads_replicas),
            ('e', status.mode.contains(Mode::NO_EVICT)),
            ('T', status.mode.contains(Mode::NO_TOUCH)),
        ];
        let flags: String =
            all.into_iter().filter_map(|(flag, holds)| holds.then_some(flag)).collect();
        if flags.is_empty() { "N".into() } else { flags }
    }
}

/// Monitors list thousands of clients at a time, and `format!` would take most of it.
struct Line<'a>(&'a mut String);

impl Line<'_> {
    #[inline(always)]
    fn text(&mut self, label: &str, value: &str) {
        self.0.push_str(label);
        self.0.push_str(value);
    }

    #[inline(always)]
    fn number(&mut self, label: &str, value: impl itoa::Integer) {
        self.0.push_str(label);
        itoa::Buffer::new()
            .format(value)
            .bytes()
            .for_each(|digit| self.0.push(char::from(digit & 0x7f)));
    }
}

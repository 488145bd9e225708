//! Carries operations out on string keys.
//!
//! An item gets a CAS token only when a client asks for one, and every change takes it away. So
//! an item without flags usually has no label, and its writes are plain ones in the log.

use std::cell::Cell;

use keelkv_engine::eviction::Policy;
use keelkv_engine::{Change, Class, Db, Entry, Event, Result};
use keelkv_types::{Item, Kind, Label, Str, Type, UnixMs};

use crate::operation::{Expiry, Failure, Mode, Operation, Outcome, Status, Verb};
use crate::protocol::number;

const SET: &Event = &Event::new(Class::STRING, "set");
const MAX_RELATIVE_SECONDS: Expiry = 30 * 24 * 3600;
/// The parts of a label's `cas`. A token fits a double, as some clients need.
const TOKEN: u64 = (1 << 53) - 1;
const STALE: u64 = 1 << 60;
const BEING_REFILLED: u64 = 1 << 61;
/// What a client is given while no token can be logged. No item has it.
const UNMATCHABLE: u64 = 1;

pub fn random_number() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}

/// Counts up from a random number, so that no two threads, processes or nodes share a stretch.
fn new_token() -> u64 {
    thread_local! {
        static NEXT: Cell<u64> = Cell::new(random_number());
    }
    NEXT.replace(NEXT.get().wrapping_add(1)) & TOKEN | (TOKEN / 2 + 1)
}

pub fn deadline(expiry: Expiry, now: UnixMs) -> Option<UnixMs> {
    match expiry {
        0 => None,
        ..0 => Some(0),
        1..=MAX_RELATIVE_SECONDS => Some(now + expiry * 1000),
        _ => Some(expiry.saturating_mul(1000)),
    }
}

/// All about an item but its value.
#[derive(Clone, Copy, Default, PartialEq)]
struct Header {
    label: Label,
    deadline: Option<UnixMs>,
}

impl Header {
    fn of(item: &Item) -> Self {
        Self { label: item.label().unwrap_or_default(), deadline: item.deadline() }
    }

    fn matches(self, token: u64) -> bool {
        token != 0 && self.label.cas & TOKEN == token
    }

    fn is_past(self, now: UnixMs) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// For a new value, with the operation's expiry if it has one.
    fn renewed(self, operation: &Operation<'_>, now: UnixMs) -> Self {
        let cas = if operation.wants_token { new_token() } else { 0 };
        let deadline = operation.expiry.map_or(self.deadline, |expiry| deadline(expiry, now));
        Self { label: Label { cas, ..self.label }, deadline }
    }

    fn outcome(self, value: &[u8], now: UnixMs) -> Outcome<'_> {
        let left = |deadline: UnixMs| (deadline - now).saturating_add(999).max(0) / 1000;
        Outcome {
            value,
            size: value.len(),
            flags: self.label.flags,
            token: (self.label.cas & TOKEN).max(UNMATCHABLE),
            seconds_left: self.deadline.map_or(-1, left),
            ..Status::Done.into()
        }
    }
}

fn string(item: Option<&Item>) -> Option<&Item> {
    item.filter(|item| item.kind() == Kind::String)
}

/// `answer` is called once, unless this fails.
#[inline]
pub fn run(
    db: &mut Db<'_>,
    operation: &Operation<'_>,
    max_value_bytes: usize,
    answer: impl FnOnce(&Outcome<'_>),
) -> Result {
    let key = &*operation.key;
    match operation.verb {
        Verb::Get if operation.expiry.is_none() && !operation.wants_token => {
            answer(&string(db.read_item(key)).map_or(Status::Missing.into(), |item| {
                let flags = item.label().map_or(0, |label| label.flags);
                Outcome { value: Str::view(item), flags, ..Status::Done.into() }
            }));
            Ok(())
        }
        Verb::Get | Verb::Examine { .. } => fetch(db, operation, answer),
        Verb::Store { mode, flags, value } => db.edit(key, |entry| {
            let (outcome, change) = store(entry, operation, (mode, flags, value), max_value_bytes);
            answer(&outcome);
            Ok(change)
        }),
        Verb::Delete => db.edit(key, |entry| {
            let (status, change) = delete(entry, operation);
            answer(&status.into());
            Ok(change)
        }),
        Verb::Count { down, delta, initial } => db.edit(key, |entry| {
            Ok(match count(entry, operation, (down, delta, initial)) {
                Ok((count, header)) => {
                    let mut digits = itoa::Buffer::new();
                    let value = digits.format(count).as_bytes();
                    answer(&header.outcome(value, entry.now()));
                    write(entry, value, header)
                }
                Err(status) => {
                    answer(&status.into());
                    Change::NONE
                }
            })
        }),
    }
}

#[inline(never)]
fn fetch(db: &mut Db<'_>, operation: &Operation<'_>, answer: impl FnOnce(&Outcome<'_>)) -> Result {
    let (key, now, may_write) = (&*operation.key, db.now(), db.may_tidy());
    let policy = db.settings().memory.policy;
    let past = |item| (Header::of(item), Policy::was_read(item), policy.unused_seconds(item, now));
    let Some((old, was_read, idle_seconds)) = string(db.peek(key)).map(past) else {
        let is_vacant = db.inspect(key).is_none();
        let Some(expiry) = operation.create.filter(|_| is_vacant) else {
            answer(&Status::Missing.into());
            return Ok(());
        };
        let mut header =
            Header { deadline: deadline(expiry, now), ..Header::default().renewed(operation, now) };
        header.label.cas |= BEING_REFILLED;
        answer(&Outcome { won: true, ..header.outcome(&[], now) });
        return db.edit(key, |entry| Ok(write(entry, &[], header)));
    };
    let (is_stale, lost) = (old.label.cas & STALE != 0, old.label.cas & BEING_REFILLED != 0);
    let (is_use, needs_refill) = match operation.verb {
        Verb::Examine { is_use, refill_under_seconds: limit } => {
            let is_due = |(at, limit): (UnixMs, i64)| (at - now) / 1000 < limit;
            (is_use, is_stale || old.deadline.zip(limit).is_some_and(is_due))
        }
        _ => (true, false),
    };
    let (mut new, won) = (old, needs_refill && !lost && may_write);
    new.deadline = operation.expiry.map_or(old.deadline, |expiry| deadline(expiry, now));
    new.label.cas |= if won { BEING_REFILLED } else { 0 };
    if operation.wants_token && old.label.cas & TOKEN == 0 && may_write {
        new.label.cas |= new_token();
    }
    let item = if is_use { db.read_item(key) } else { db.inspect(key) };
    let outcome = new.outcome(item.map_or(&[], Str::view), now);
    answer(&Outcome { was_read, idle_seconds, is_stale, won, lost, ..outcome });
    if new == old { Ok(()) } else { db.edit(key, |entry| Ok(amend(entry, old, new))) }
}

#[inline]
fn store(
    entry: &mut Entry<'_>,
    operation: &Operation<'_>,
    (mode, flags, value): (Mode, u32, &[u8]),
    max_value_bytes: usize,
) -> (Outcome<'static>, Change) {
    let (now, item) = (entry.now(), string(entry.item()));
    let refuse = |status: Status| (status.into(), Change::NONE);
    let mut header =
        Header { label: Label { flags, cas: 0 }, deadline: None }.renewed(operation, now);
    match (mode, item, operation.token) {
        (Mode::Add, _, _) if entry.exists() => return refuse(Status::NotStored),
        (Mode::Add, _, _) | (Mode::Set, None, None) => {}
        (Mode::Set | Mode::Replace, None, Some(_)) => return refuse(Status::Missing),
        (_, None, _) => return refuse(Status::NotStored),
        (_, Some(item), Some(token)) if !Header::of(item).matches(token) => {
            if !operation.invalidates {
                return refuse(Status::Changed);
            }
            header.deadline = item.deadline();
            header.label.cas |= STALE | Header::of(item).label.cas & BEING_REFILLED;
        }
        _ => {}
    }
    let mut joined = None;
    if let (Mode::Append | Mode::Prepend, Some(item)) = (mode, item) {
        let (old, kept) = (Str::view(item), Header::of(item));
        if old.len() + value.len() > max_value_bytes {
            return refuse(Status::Failed(Failure::TooLarge));
        }
        (header.label.flags, header.deadline) = (kept.label.flags, kept.deadline);
        joined = Some(if mode == Mode::Append { [old, value] } else { [value, old] }.concat());
    }
    let value = joined.as_deref().unwrap_or(value);
    let outcome =
        Outcome { size: value.len(), token: header.label.cas & TOKEN, ..Status::Done.into() };
    (outcome, write(entry, value, header))
}

fn delete(entry: &mut Entry<'_>, operation: &Operation<'_>) -> (Status, Change) {
    let Some(old) = entry.item().map(Header::of) else { return (Status::Missing, Change::NONE) };
    if operation.token.is_some_and(|token| !old.matches(token)) {
        return (Status::Changed, Change::NONE);
    }
    if !operation.invalidates || string(entry.item()).is_none() {
        return (Status::Done, remove(entry));
    }
    let mut new = old.renewed(operation, entry.now());
    new.label.cas |= STALE;
    (Status::Done, amend(entry, old, new))
}

/// The new count, and the header to write it with.
fn count(
    entry: &Entry<'_>,
    operation: &Operation<'_>,
    (down, delta, initial): (bool, u64, u64),
) -> std::result::Result<(u64, Header), Status> {
    let (now, not_number) = (entry.now(), Status::Failed(Failure::NotNumber));
    let Some(item) = entry.item() else {
        let deadline = deadline(operation.create.ok_or(Status::Missing)?, now);
        return Ok((initial, Header { deadline, ..Header::default().renewed(operation, now) }));
    };
    let (old, text) = (Header::of(item), Str::view(string(Some(item)).ok_or(not_number)?));
    if operation.token.is_some_and(|token| !old.matches(token)) {
        return Err(Status::Changed);
    }
    let count: u64 = number(text.trim_ascii()).ok_or(not_number)?;
    let count = if down { count.saturating_sub(delta) } else { count.wrapping_add(delta) };
    Ok((count, old.renewed(operation, now)))
}

#[inline]
fn write(entry: &mut Entry<'_>, value: &[u8], header: Header) -> Change {
    if header.is_past(entry.now()) {
        return remove(entry);
    }
    let (key, Header { label, deadline }) = (entry.key(), header);
    match deadline {
        Some(at) => {
            entry.log(&[b"SET", key, value, b"PXAT", itoa::Buffer::new().format(at).as_bytes()]);
        }
        None => entry.log(&[b"SET", key, value]),
    }
    entry.forget_reads();
    if label == Label::default() {
        entry.set_string(value, deadline);
    } else {
        entry.put(Str::labelled_item(key, value, deadline, label));
        entry.set_label(label);
    }
    Change::event(SET).then_if(deadline.is_some(), Event::EXPIRE)
}

/// Changes an item's header and not its value.
fn amend(entry: &mut Entry<'_>, old: Header, new: Header) -> Change {
    if new.deadline != old.deadline && new.is_past(entry.now()) {
        return remove(entry);
    }
    let key = entry.key();
    entry.keep_access();
    entry.set_deadline(new.deadline);
    let change = match new.deadline {
        same if same == old.deadline => Change::SILENT.keep_watchers().uncounted(),
        Some(at) => {
            entry.log(&[b"PEXPIREAT", key, itoa::Buffer::new().format(at).as_bytes()]);
            Change::event(Event::EXPIRE)
        }
        None => {
            entry.log(&[b"PERSIST", key]);
            Change::event(Event::PERSIST)
        }
    };
    if new.label != Label::default() || new.deadline == old.deadline {
        entry.set_label(new.label);
    }
    change
}

fn remove(entry: &mut Entry<'_>) -> Change {
    let deleted = entry.delete();
    if deleted {
        entry.log(&[b"DEL", entry.key()]);
    }
    Change::when(deleted, Event::DEL)
}

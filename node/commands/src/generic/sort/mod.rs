//! SORT: a list, set or sorted set in order, by its elements or by other keys.

mod pattern;

use std::cmp::Ordering;
use std::ops::Range;

use keelkv_engine::prelude::*;
use keelkv_engine::spec::{BeginSearch, FindKeys};
use keelkv_engine::{Db, Engine, Keyword, Origin};
use keelkv_types::list::End;
use keelkv_types::number::parse_f64;
use keelkv_types::{Item, Kind, List, Set, Type, ZSet};
use keelkv_wire::key_slot;

use pattern::Pattern;

pub const COMMANDS: &[Spec] = &[SORT, SORT_RO];

const STORE_EVENT: &Event = &Event::new(Class::LIST, "sortstore");

const READS: &[KeyFlags] = &[KeyFlags::RO, KeyFlags::ACCESS];
const SOURCE: KeySpec = KeySpec::at(1, READS);
const PATTERNS: KeySpec = KeySpec::new(BeginSearch::Unknown, FindKeys::Unknown, READS);
const DESTINATION: KeySpec =
    KeySpec::new(BeginSearch::Unknown, FindKeys::Unknown, &[KeyFlags::OW, KeyFlags::UPDATE]);

const fn sorter(
    name: &'static str,
    summary: &'static str,
    since: &'static str,
    syntax: &'static str,
) -> Spec {
    Spec::new(name, Group::Generic, sort)
        .arity(AtLeast(2))
        .categories(&[Category::SET, Category::SORTEDSET, Category::LIST, Category::DANGEROUS])
        .scope(Scope::KeyspaceIf(may_read_any_key))
        .docs(since, "O(N + M log M), for N elements of which M are wanted", summary, syntax)
}

const SORT: Spec = sorter(
    "sort",
    "Sorts the elements of a list, set or sorted set, and can store them as a list.",
    "1.0.0",
    "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA] \
     [STORE destination]",
)
.flags(&[Flags::WRITE, Flags::DENYOOM])
.keys(&[SOURCE, PATTERNS, DESTINATION])
.key_finder(|request, found| {
    found(1, SOURCE.flags);
    if let Some(index) = operands(request, &[b"STORE"]).last() {
        found(index, DESTINATION.flags);
    }
});

const SORT_RO: Spec = sorter(
    "sort_ro",
    "Sorts the elements of a list, set or sorted set.",
    "7.0.0",
    "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA]",
)
.flags(&[Flags::READONLY])
.keys(&[SOURCE, PATTERNS]);

/// The index of the word after each of these options.
fn operands(request: &[&[u8]], options: &[&[u8]]) -> impl Iterator<Item = usize> {
    let mut next = 2;
    let each_option = std::iter::from_fn(move || {
        let (word, operand) = (Keyword::new(request.get(next)?), next + 1);
        next += match word.upper() {
            b"LIMIT" => 3,
            b"BY" | b"GET" | b"STORE" => 2,
            _ => 1,
        };
        Some((operand < request.len() && options.contains(&word.upper())).then_some(operand))
    });
    each_option.flatten()
}

/// In a cluster, only a standalone server's log can run a pattern that leaves the slot of the key.
fn may_read_any_key(request: &[&[u8]], engine: &Engine) -> bool {
    operands(request, &[b"BY", b"GET"]).map(|index| request[index]).any(|pattern| {
        pattern.contains(&b'*') && !(engine.is_cluster() && is_in_slot_of(pattern, request[1]))
    })
}

fn is_in_slot_of(pattern: &[u8], key: &[u8]) -> bool {
    crate::scan::only_slot(pattern) == Some(key_slot(key))
}

struct Options<'a> {
    by: Option<Pattern<'a>>,
    /// A BY pattern without `*` was given.
    keeps_order: bool,
    gets: Vec<Pattern<'a>>,
    offset: usize,
    count: usize,
    descending: bool,
    alpha: bool,
    destination: Option<&'a [u8]>,
}

impl<'a> Options<'a> {
    fn parse(cx: &Ctx<'_>, mut args: Args<'a>) -> Result<Self> {
        let mut options = Self {
            by: None,
            keeps_order: false,
            gets: Vec::new(),
            offset: 0,
            count: usize::MAX,
            descending: false,
            alpha: false,
            destination: None,
        };
        while let Some(word) = args.keyword() {
            match word.upper() {
                b"ASC" => options.descending = false,
                b"DESC" => options.descending = true,
                b"ALPHA" => options.alpha = true,
                b"LIMIT" if args.len() >= 2 => {
                    options.offset = args.int()?.try_into().unwrap_or(0);
                    options.count = args.int()?.try_into().unwrap_or(usize::MAX);
                }
                b"STORE" if cx.command().spec.flags.contains(Flags::WRITE) => {
                    options.destination = Some(args.bytes()?);
                }
                b"BY" => match args.bytes()? {
                    text if text.contains(&b'*') => {
                        options.by = Some(admit(cx, "BY", args.all(), text)?)
                    }
                    _ => options.keeps_order = true,
                },
                b"GET" => options.gets.push(admit(cx, "GET", args.all(), args.bytes()?)?),
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// The positions that LIMIT selects.
    fn window(&self, len: usize) -> Range<usize> {
        self.offset.min(len)..self.offset.saturating_add(self.count).min(len)
    }
}

fn admit<'a>(cx: &Ctx<'_>, option: &str, request: &[&[u8]], text: &'a [u8]) -> Result<Pattern<'a>> {
    if cx.engine.is_cluster()
        && cx.session.origin == Origin::Client
        && text != b"#"
        && !is_in_slot_of(text, request[1])
    {
        return Err(format!(
            "ERR {option} option of SORT denied in Cluster mode when keys formed by the pattern \
             may be in different slots."
        )
        .into());
    }
    if !cx.reads_any_key(request) {
        return Err(format!(
            "ERR {option} option of SORT denied due to insufficient ACL permissions."
        )
        .into());
    }
    Ok(Pattern::new(text))
}

/// Strings laid end to end. Elements are copied here because a lookup may move their item.
#[derive(Default)]
struct Strings {
    bytes: Vec<u8>,
    spans: Vec<Option<Range<usize>>>,
}

impl Strings {
    fn push(&mut self, text: &[u8]) {
        self.spans.push(Some(self.bytes.len()..self.bytes.len() + text.len()));
        self.bytes.extend_from_slice(text);
    }

    fn push_found(&mut self, db: &mut Db<'_>, pattern: Pattern<'_>, element: &[u8]) {
        let start = self.bytes.len();
        let found = pattern.find(db, element, &mut self.bytes);
        self.spans.push(found.then_some(start..self.bytes.len()));
    }

    fn iter(&self) -> impl ExactSizeIterator<Item = Option<&[u8]>> + Clone {
        self.spans.iter().map(|span| span.clone().map(|span| &self.bytes[span]))
    }
}

fn sort(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let key = args.bytes()?;
    let mut options = Options::parse(cx, args)?;
    let must_repeat = options.destination.is_some() || cx.is_nested() && !cx.in_exec();
    let mut elements = Strings::default();
    if let Some(item) = cx.db.read_item(key) {
        // A set's own order differs from node to node.
        if item.kind() == Kind::Set && options.keeps_order && must_repeat {
            (options.keeps_order, options.alpha, options.by) = (false, true, None);
        }
        collect(item, &options, &mut elements)?;
    }
    let mut order: Vec<&[u8]> = elements.iter().flatten().collect();
    if !options.keeps_order {
        order = arrange(&mut cx.db, order, &options)?;
    }

    if options.gets.is_empty() {
        return deliver(cx, order.iter().copied().map(Some), options.destination);
    }
    let mut found = Strings::default();
    for element in order {
        options.gets.iter().for_each(|&pattern| found.push_found(&mut cx.db, pattern, element));
    }
    deliver(cx, found.iter(), options.destination)
}

/// Copies the elements to be sorted or, if they keep their order, those that are wanted.
fn collect(item: &Item, options: &Options<'_>, elements: &mut Strings) -> Result {
    let reversed = options.keeps_order && options.descending && item.kind() != Kind::Set;
    let wanted = |len: usize| match options.window(len) {
        _ if !options.keeps_order => 0..len,
        window if reversed => len - window.end..len - window.start,
        window => window,
    };
    match item.kind() {
        Kind::List => {
            let list = List::view(item);
            list.range(wanted(list.len())).for_each(|element| elements.push(element));
        }
        Kind::SortedSet => {
            let set = ZSet::view(item);
            set.range(wanted(set.len())).for_each(|(member, _)| elements.push(member));
        }
        Kind::Set => {
            let (set, range) = (Set::view(item), wanted(Set::view(item).len()));
            set.iter()
                .take(range.end)
                .skip(range.start)
                .for_each(|member| elements.push(&member.text()));
            // Equal weights leave elements in this order, which a replica has to share.
            if options.alpha && options.by.is_some() && options.destination.is_some() {
                let Strings { bytes, spans } = elements;
                spans.sort_unstable_by_key(|span| span.clone().map(|span| &bytes[span]));
            }
        }
        _ => return Err(Error::WRONG_TYPE),
    }
    if reversed {
        elements.spans.reverse();
    }
    Ok(())
}

/// The elements that LIMIT selects, in order.
fn arrange<'e>(
    db: &mut Db<'_>,
    elements: Vec<&'e [u8]>,
    options: &Options<'_>,
) -> Result<Vec<&'e [u8]>> {
    let mut found = Strings::default();
    if let Some(pattern) = options.by {
        elements.iter().for_each(|element| found.push_found(db, pattern, element));
    }
    let weights: Vec<_> = match options.by {
        Some(_) => found.iter().collect(),
        None => elements.iter().copied().map(Some).collect(),
    };
    let window = options.window(elements.len());
    let directed = |order: Ordering| if options.descending { order.reverse() } else { order };
    if options.alpha {
        let mut rows: Vec<_> = weights.into_iter().zip(0..).collect();
        let rows = select(&mut rows, window, |a, b| directed(a.0.cmp(&b.0)).then(a.1.cmp(&b.1)));
        return Ok(rows.iter().map(|&(_, index): &(_, usize)| elements[index]).collect());
    }
    // Adding zero makes a negative zero equal to the other.
    let score = |text| parse_f64(text).map(|score| score + 0.0);
    let scores = weights.into_iter().map(|weight| weight.map_or(Some(0.0), score));
    let mut rows: Vec<_> = (scores.zip(elements).map(|(score, element)| Some((score?, element))))
        .collect::<Option<_>>()
        .ok_or(Error::new("ERR One or more scores can't be converted into double"))?;
    let rows =
        select(&mut rows, window, |a, b| directed(a.0.total_cmp(&b.0).then_with(|| a.1.cmp(b.1))));
    Ok(rows.iter().map(|&(_, element)| element).collect())
}

/// Sorts only as much as it takes to know the rows in `window`.
fn select<T>(mut rows: &mut [T], window: Range<usize>, order: impl Fn(&T, &T) -> Ordering) -> &[T] {
    if window.is_empty() {
        return &[];
    }
    if window.end < rows.len() {
        rows = rows.select_nth_unstable_by(window.end, &order).0;
    }
    if window.start > 0 {
        rows = rows.select_nth_unstable_by(window.start - 1, &order).2;
    }
    rows.sort_unstable_by(order);
    rows
}

fn deliver<'v>(
    cx: &mut Ctx<'_>,
    values: impl ExactSizeIterator<Item = Option<&'v [u8]>> + Clone,
    destination: Option<&[u8]>,
) -> Result {
    let len = values.len();
    let Some(key) = destination else {
        cx.reply.array(len);
        values.for_each(|value| cx.reply.bulk_or_null(value));
        return Ok(());
    };
    cx.reply.count(len);
    cx.db.edit(key, |entry| {
        if len == 0 {
            return Ok(Change::when(entry.delete(), Event::DEL));
        }
        let mut list = Item::new(key, Kind::List, &[]);
        List::edit(&mut list, entry.limits())
            .push_all(End::Right, values.map(Option::unwrap_or_default));
        entry.put(list);
        Ok(Change::of(len, STORE_EVENT))
    })
}

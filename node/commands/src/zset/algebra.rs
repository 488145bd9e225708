//! Unions, intersections and differences of sorted sets and plain sets.

use hashbrown::HashMap;
use keelkv_engine::prelude::*;
use keelkv_types::number::parse_f64;
use keelkv_types::set::SetRef;
use keelkv_types::zset::{Entry, ZSetRef, sort};
use keelkv_types::{Item, Kind, Set, Text, Type, ZSet};

use super::event;
use super::output::{Listing, build, store};

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Union,
    Intersection,
    Difference,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Reply,
    Store,
    Count,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Aggregate {
    #[default]
    Sum,
    Min,
    Max,
    Count,
}

impl Aggregate {
    fn weigh(self, score: f64, source: &Source<'_>) -> f64 {
        if self == Self::Count { source.weight } else { score * source.weight }
    }

    fn combine(self, total: f64, score: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => zero_if_nan(total + score),
            Self::Min if score < total => score,
            Self::Max if score > total => score,
            Self::Min | Self::Max => total,
        }
    }
}

fn zero_if_nan(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

struct Source<'a> {
    members: Members<'a>,
    weight: f64,
}

enum Members<'a> {
    Scored(ZSetRef<'a>),
    /// Each with the score 1.
    Plain(SetRef<'a>),
}

impl<'a> Source<'a> {
    fn new(item: Option<&'a Item>) -> Result<Self> {
        let members = match item.map(|item| (item, item.kind())) {
            None => Members::Scored(ZSetRef::default()),
            Some((item, Kind::SortedSet)) => Members::Scored(ZSet::view(item)),
            Some((item, Kind::Set)) => Members::Plain(Set::view(item)),
            Some(_) => return Err(Error::WRONG_TYPE),
        };
        Ok(Self { members, weight: 1.0 })
    }

    fn len(&self) -> usize {
        match self.members {
            Members::Scored(set) => set.len(),
            Members::Plain(set) => set.len(),
        }
    }

    fn score(&self, member: &[u8]) -> Option<f64> {
        match self.members {
            Members::Scored(set) => set.score(member),
            Members::Plain(set) => set.contains(member).then_some(1.0),
        }
    }

    fn iter(&self) -> impl Iterator<Item = (Text<'a>, f64)> {
        let (scored, plain) = match self.members {
            Members::Scored(set) => (set, None),
            Members::Plain(set) => (ZSetRef::default(), Some(set)),
        };
        let plain = plain.into_iter().flat_map(SetRef::iter).map(|member| (member.text(), 1.0));
        scored.iter().map(|(member, score)| (Text::Borrowed(member), score)).chain(plain)
    }
}

#[derive(Default)]
struct Options {
    aggregate: Aggregate,
    with_scores: bool,
    /// 0 for none.
    limit: usize,
}

impl Options {
    fn parse(
        mut args: Args<'_>,
        sources: &mut [Source<'_>],
        operation: Operation,
        output: Output,
    ) -> Result<Self> {
        let mut options = Self::default();
        let weighs = operation != Operation::Difference && output != Output::Count;
        while let Some(keyword) = args.keyword() {
            match keyword.upper() {
                b"WEIGHTS" if weighs => {
                    for (text, source) in args.several(sources.len())?.iter().zip(&mut *sources) {
                        source.weight =
                            parse_f64(text).ok_or(Error::new("ERR weight value is not a float"))?;
                    }
                }
                b"AGGREGATE" if weighs => {
                    options.aggregate = match args.keyword().ok_or(Error::SYNTAX)?.upper() {
                        b"SUM" => Aggregate::Sum,
                        b"MIN" => Aggregate::Min,
                        b"MAX" => Aggregate::Max,
                        b"COUNT" => Aggregate::Count,
                        _ => return Err(Error::SYNTAX),
                    }
                }
                b"WITHSCORES" if output == Output::Reply => options.with_scores = true,
                b"LIMIT" if output == Output::Count && !args.is_empty() => {
                    options.limit = args.count_or(0, Error::new("ERR LIMIT can't be negative"))?;
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }
}

pub fn run(cx: &mut Ctx<'_>, mut args: Args<'_>, operation: Operation, output: Output) -> Result {
    let destination = if output == Output::Store { Some(args.bytes()?) } else { None };
    let Ok(key_count @ 1..) = usize::try_from(args.int()?) else {
        let name = &cx.command().name;
        return Err(format!("ERR at least 1 input key is needed for '{name}' command").into());
    };
    let limits = cx.db.settings().limits.clone();
    let sources = cx.db.read_items(args.several(key_count)?).map(Source::new);
    let mut sources = sources.collect::<Result<Vec<_>>>()?;
    let Options { aggregate, with_scores, limit } =
        Options::parse(args, &mut sources, operation, output)?;
    if operation != Operation::Difference {
        // Sums depend on their order in the last digit, and this is Redis's.
        sources.sort_by_key(Source::len);
    }
    if output == Output::Count {
        let limit = if limit == 0 { usize::MAX } else { limit };
        cx.reply.count(intersection(&sources, aggregate).take(limit).count());
        return Ok(());
    }
    let found: Vec<_> = match operation {
        Operation::Union => union(&sources, aggregate),
        Operation::Intersection => intersection(&sources, aggregate).collect(),
        Operation::Difference => difference(&sources),
    };
    let mut entries: Vec<Entry<'_>> = found.iter().map(|(text, score)| (&**text, *score)).collect();
    sort(&mut entries);
    let Some(destination) = destination else {
        Listing::new(cx.reply, with_scores).write(cx.reply, entries.into_iter());
        return Ok(());
    };
    let event = match operation {
        Operation::Union => event::ZUNIONSTORE,
        Operation::Intersection => event::ZINTERSTORE,
        Operation::Difference => event::ZDIFFSTORE,
    };
    let item = build(destination, &entries, &limits);
    store(cx, destination, item, event)
}

fn union<'a>(sources: &[Source<'a>], aggregate: Aggregate) -> Vec<(Text<'a>, f64)> {
    let mut totals = HashMap::with_capacity(sources.last().map_or(0, Source::len));
    for source in sources {
        source.iter().for_each(|(member, score)| {
            let score = zero_if_nan(aggregate.weigh(score, source));
            let total = totals.entry(member);
            total.and_modify(|total| *total = aggregate.combine(*total, score)).or_insert(score);
        });
    }
    totals.into_iter().collect()
}

fn intersection<'a>(
    sources: &[Source<'a>],
    aggregate: Aggregate,
) -> impl Iterator<Item = (Text<'a>, f64)> {
    let (smallest, others) = (&sources[0], &sources[1..]);
    smallest.iter().filter_map(move |(member, score)| {
        let first = zero_if_nan(aggregate.weigh(score, smallest));
        let total = others.iter().try_fold(first, |total, other| {
            Some(aggregate.combine(total, aggregate.weigh(other.score(&member)?, other)))
        })?;
        Some((member, total))
    })
}

fn difference<'a>(sources: &[Source<'a>]) -> Vec<(Text<'a>, f64)> {
    let (first, others) = (&sources[0], &sources[1..]);
    // Asking each of many small sets about each member would take quadratic time.
    if first.len() * others.len() / 2 > sources.iter().map(Source::len).sum() {
        let excluded: HashMap<_, _> = others.iter().flat_map(Source::iter).collect();
        return first.iter().filter(|(member, _)| !excluded.contains_key(member)).collect();
    }
    let is_kept = |member: &[u8]| others.iter().all(|other| other.score(member).is_none());
    first.iter().filter(|(member, _)| is_kept(member)).collect()
}

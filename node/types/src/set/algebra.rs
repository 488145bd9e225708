//! Unions, intersections and differences.

use super::{Form, SetRef, member};
use crate::Element;
use crate::table::{LOOKUPS, ones};

/// Up to this many times the size, walking a set of integers beats searching it for each.
const MAX_WALK_RATIO: usize = 8;

/// Each member of any of the sets, once. Those of integer sets come in order, as in Redis.
pub fn union<'a>(sets: &[SetRef<'a>]) -> Vec<Element<'a>> {
    let members = sets.iter().flat_map(|set| set.iter());
    if sets.iter().all(|set| matches!(set.0, Form::Ints(_))) {
        let mut ints = Vec::with_capacity(sets.iter().map(|set| set.len()).sum());
        members.for_each(|member| ints.extend(member.as_int()));
        ints.sort();
        ints.dedup();
        return ints.into_iter().map(Element::Int).collect();
    }
    let largest = sets.iter().map(|set| set.len()).max().unwrap_or(0);
    let (mut seen, mut union) =
        (hashbrown::HashSet::with_capacity(2 * largest), Vec::with_capacity(2 * largest));
    members.for_each(|member| {
        let identity = match member {
            Element::Bytes(bytes) => member.as_int().ok_or(bytes),
            Element::Int(value) => Ok(value),
        };
        if seen.insert(identity) {
            union.push(member);
        }
    });
    union
}

#[derive(Clone, Copy, PartialEq)]
pub enum Within {
    All,
    None,
}

impl<'a> SetRef<'a> {
    /// The members that are within all or none of the `others`, in this set's order. It may stop
    /// once it has `enough`.
    pub fn sift(self, within: Within, others: &[SetRef<'_>], enough: usize) -> Vec<Element<'a>> {
        let are_ascending = matches!(self.0, Form::Ints(_));
        let sift = |batch: &mut Vec<_>| {
            others
                .iter()
                .for_each(|other| other.retain(batch, within == Within::All, are_ascending));
        };
        let Form::Table(table) = self.0 else {
            let mut all = Vec::with_capacity(self.len());
            match self.0 {
                Form::Ints(ints) => all.extend(ints.iter().map(Element::Int)),
                _ => self.iter().for_each(|member| all.push(member)),
            }
            sift(&mut all);
            return all;
        };
        let (mut kept, mut batch) = (Vec::new(), Vec::new());
        for items in table.items().batches() {
            if kept.len() >= enough {
                break;
            }
            batch.extend(items.map(member));
            sift(&mut batch);
            kept.append(&mut batch);
        }
        kept
    }

    /// Keeps the candidates that this set has, if they are `wanted`, and otherwise the others.
    fn retain(self, candidates: &mut Vec<Element<'_>>, wanted: bool, are_ascending: bool) {
        match self.0 {
            Form::Ints(ints)
                if are_ascending && ints.len() <= MAX_WALK_RATIO * candidates.len() =>
            {
                let mut next = 0;
                candidates.retain(|candidate| {
                    let Element::Int(value) = *candidate else { unreachable!("of an integer set") };
                    while next < ints.len() && ints.get(next) < value {
                        next += 1;
                    }
                    (next < ints.len() && ints.get(next) == value) == wanted
                });
            }
            Form::Table(table) => {
                let mut kept = 0;
                for start in (0..candidates.len()).step_by(LOOKUPS) {
                    let batch = &candidates[start..candidates.len().min(start + LOOKUPS)];
                    let (found, all) =
                        (table.items().has_each(batch), u64::MAX >> (LOOKUPS - batch.len()));
                    for index in ones(if wanted { found } else { all & !found }) {
                        (candidates[kept], kept) = (candidates[start + index], kept + 1);
                    }
                }
                candidates.truncate(kept);
            }
            _ => candidates.retain(|&candidate| self.contains(candidate) == wanted),
        }
    }
}

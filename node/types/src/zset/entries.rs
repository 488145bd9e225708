//! Iteration over a range of ranks, from either end.

use std::ops::Range;

use super::page::Page;
use super::tree::{Spot, Tree};
use super::{Entry, Layout};

#[derive(Clone)]
pub struct Entries<'a> {
    layout: Layout<'a>,
    ranks: Range<usize>,
    front: End<'a>,
    back: End<'a>,
}

/// The part of a page that one end has not reached yet.
#[derive(Clone, Default)]
struct End<'a> {
    page: Page<'a>,
    rest: Range<usize>,
    leaf: Option<u32>,
}

impl<'a> Entries<'a> {
    #[inline]
    pub(super) fn new(layout: Layout<'a>, ranks: Range<usize>) -> Self {
        let end = match layout {
            Layout::Packed(page) => End { page, rest: ranks.clone(), leaf: None },
            Layout::Tree(_) => End::default(),
        };
        Self { layout, ranks, front: end.clone(), back: end }
    }
}

impl<'a> End<'a> {
    fn turn_page(&mut self, tree: &'a Tree, rank: usize, forward: bool) {
        let (leaf, page, rest) = match self.leaf {
            Some(leaf) => {
                let (leaf, page) = tree.neighbour(leaf, forward);
                (leaf, page, 0..page.len())
            }
            None => {
                let Spot { leaf, index } = tree.select(rank);
                let page = tree.page(leaf);
                (leaf, page, if forward { index..page.len() } else { 0..index + 1 })
            }
        };
        *self = Self { page, rest, leaf: Some(leaf) };
    }
}

impl<'a> Iterator for Entries<'a> {
    type Item = Entry<'a>;

    #[inline]
    fn next(&mut self) -> Option<Entry<'a>> {
        let rank = self.ranks.next()?;
        if self.front.rest.is_empty()
            && let Layout::Tree(tree) = self.layout
        {
            self.front.turn_page(tree, rank, true);
        }
        Some(self.front.page.get(self.front.rest.next()?))
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.ranks.size_hint()
    }
}

impl<'a> DoubleEndedIterator for Entries<'a> {
    #[inline]
    fn next_back(&mut self) -> Option<Entry<'a>> {
        let rank = self.ranks.next_back()?;
        if self.back.rest.is_empty()
            && let Layout::Tree(tree) = self.layout
        {
            self.back.turn_page(tree, rank, false);
        }
        Some(self.back.page.get(self.back.rest.next_back()?))
    }
}

impl ExactSizeIterator for Entries<'_> {}

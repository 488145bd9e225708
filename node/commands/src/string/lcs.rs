//! LCS: the longest common subsequence of two strings.

use std::ops::Range;

use keelkv_engine::prelude::*;
use keelkv_types::Str;

pub const LCS: Spec = Spec::new("lcs", Group::String, lcs)
    .arity(AtLeast(3))
    .flags(&[Flags::READONLY])
    .keys(&[KeySpec::at(1, &[KeyFlags::RO, KeyFlags::ACCESS]).through(1, 1)])
    .docs(
        "7.0.0",
        "O(N*M) in the strings' lengths",
        "Finds the longest common subsequence of two strings.",
        "key1 key2 [LEN] [IDX] [MINMATCHLEN min-match-len] [WITHMATCHLEN]",
    );

fn lcs(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let max_bytes = cx.db.settings().proto_max_bulk_len;
    let values = cx.db.read_many::<Str>(args.several(2)?);
    let values =
        values.map_err(|_| Error::new("ERR The specified keys must contain string values"))?;
    let (a, b) = (values[0].unwrap_or_default(), values[1].unwrap_or_default());
    let (mut only_len, mut indexes, mut with_lens, mut min_len) = (false, false, false, 0);
    while let Some(word) = args.keyword() {
        match word.upper() {
            b"LEN" => only_len = true,
            b"IDX" => indexes = true,
            b"WITHMATCHLEN" => with_lens = true,
            b"MINMATCHLEN" => min_len = args.int()?.max(0) as usize,
            _ => return Err(Error::SYNTAX),
        }
    }
    if only_len && indexes {
        return Err(Error::new(
            "ERR If you want both the length and indexes, please just use IDX.",
        ));
    }
    // Redis's limit, which comes from its table of 4 bytes a cell. Here it bounds the time.
    if (a.len() + 1).saturating_mul(b.len() + 1).saturating_mul(4) > max_bytes {
        return Err(Error::new(
            "ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len",
        ));
    }

    let mut runs = common_runs(a, b);
    let len = runs.iter().map(|(run, _)| run.len()).sum();
    if only_len {
        cx.reply.count(len);
    } else if indexes {
        runs.retain(|(run, _)| run.len() >= min_len);
        cx.reply.map(2);
        cx.reply.bulk("matches");
        cx.reply.array(runs.len());
        for (run, start_in_b) in runs {
            cx.reply.array(2 + usize::from(with_lens));
            for start in [run.start, start_in_b] {
                cx.reply.array(2);
                cx.reply.count(start);
                cx.reply.count(start + run.len() - 1);
            }
            if with_lens {
                cx.reply.count(run.len());
            }
        }
        cx.reply.bulk("len");
        cx.reply.count(len);
    } else {
        let bytes: Vec<u8> = runs.into_iter().rev().flat_map(|(run, _)| &a[run]).copied().collect();
        cx.reply.bulk(bytes);
    }
    Ok(())
}

/// The unbroken runs of a longest common subsequence, last first: where each lies in `a`, and
/// where it starts in `b`.
fn common_runs(a: &[u8], b: &[u8]) -> Vec<(Range<usize>, usize)> {
    let lengths = Lengths::new(a, b);
    let mut runs: Vec<(Range<usize>, usize)> = Vec::new();
    let (mut i, mut j) = (a.len(), b.len());
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            match runs.last_mut() {
                Some((run, start)) if (run.start, *start) == (i, j) => {
                    (run.start, *start) = (i - 1, j - 1);
                }
                _ => runs.push((i - 1..i, j - 1)),
            }
            (i, j) = (i - 1, j - 1);
        } else if lengths.grows_at(i, j) {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    runs
}

/// The usual table of lengths for all pairs of prefixes, at one bit a cell: a row's bit is clear
/// where the length is one more than in the cell before. A row follows from the one above it by
/// an addition (Crochemore, Iliopoulos, Pinzon and Reid, 2001).
struct Lengths {
    rows: Vec<u64>,
    row_words: usize,
}

impl Lengths {
    fn new(a: &[u8], b: &[u8]) -> Self {
        let row_words = b.len().div_ceil(64);
        // Each byte of `a` has a row of bits for its places in `b`. All other bytes share row 0.
        let (mut row_of, mut kinds) = ([0u16; 256], 1);
        for &byte in a {
            let row = &mut row_of[usize::from(byte)];
            if *row == 0 {
                (*row, kinds) = (kinds, kinds + 1);
            }
        }
        let start_of = |byte: u8| usize::from(row_of[usize::from(byte)]) * row_words;
        let mut places = vec![0u64; usize::from(kinds) * row_words];
        for (index, &byte) in b.iter().enumerate() {
            places[start_of(byte) + index / 64] |= 1 << (index % 64);
        }
        let mut rows = vec![u64::MAX; row_words * (a.len() + 1)];
        for (index, &byte) in a.iter().enumerate() {
            let (above, row) = rows[index * row_words..].split_at_mut(row_words);
            let mut carry = false;
            for ((word, &above), &places) in
                row.iter_mut().zip(&*above).zip(&places[start_of(byte)..])
            {
                let sum;
                (sum, carry) = above.carrying_add(above & places, carry);
                *word = sum | above & !places;
            }
        }
        Self { rows, row_words }
    }

    /// Whether the first `i` bytes of `a` share more with the first `j` of `b` than with one fewer.
    fn grows_at(&self, i: usize, j: usize) -> bool {
        self.rows[i * self.row_words + (j - 1) / 64] >> ((j - 1) % 64) & 1 == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_agree_with_the_plain_table() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let mut text = || (0..rng.usize(..200)).map(|_| rng.u8(..4)).collect::<Vec<_>>();
            let (a, b) = (text(), text());
            let lengths = Lengths::new(&a, &b);
            let mut table = vec![vec![0; b.len() + 1]; a.len() + 1];
            for (i, j) in (1..=a.len()).flat_map(|i| (1..=b.len()).map(move |j| (i, j))) {
                let diagonal = table[i - 1][j - 1] + usize::from(a[i - 1] == b[j - 1]);
                table[i][j] = diagonal.max(table[i - 1][j]).max(table[i][j - 1]);
                assert_eq!(lengths.grows_at(i, j), table[i][j] > table[i][j - 1]);
            }
            let found: usize = common_runs(&a, &b).iter().map(|(run, _)| run.len()).sum();
            assert_eq!(found, table[a.len()][b.len()]);
        }
    }
}

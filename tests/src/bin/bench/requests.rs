//! Makes batches of requests from templates. A batch is encoded once; its holes have fixed widths and are refilled.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use percent_encoding::percent_decode_str;

const TEXT_POOL_LEN: usize = 1 << 16;

enum Filler {
    /// `{N}` or `{A..B}`. A fill counts through all its values, unless it is written `{~N}`.
    Number { values: Range<u64>, is_counted: bool },
    /// `{=}` or `{=N}`: an earlier number again, by its position among the numbers.
    Same(usize),
    /// `{*N}`: random letters and digits.
    Text,
}

struct Hole {
    place: Range<usize>,
    filler: Filler,
}

/// One pass over a list of templates.
pub struct Requests {
    encoded: Vec<u8>,
    holes: Vec<Hole>,
    text_pool: Vec<u8>,
    rng: Rng,
    /// Those of the pass that is being filled.
    numbers: Vec<u64>,
    pub commands: usize,
}

impl Requests {
    /// The seed is fixed, so every server gets the same requests.
    pub fn new(templates: &[String]) -> Result<Self> {
        ensure!(!templates.is_empty(), "there is nothing to run");
        let (mut encoded, mut holes, mut number_widths) = (Vec::new(), Vec::new(), Vec::new());
        for template in templates {
            let words = words(template)?;
            encoded.extend(format!("*{}\r\n", words.len()).bytes());
            for word in words {
                let (arg, fillers) = parse_word(word, &mut number_widths);
                encoded.extend(format!("${}\r\n", arg.len()).bytes());
                holes.extend(fillers.into_iter().map(|Hole { place, filler }| Hole {
                    place: encoded.len() + place.start..encoded.len() + place.end,
                    filler,
                }));
                encoded.extend(arg);
                encoded.extend(b"\r\n");
            }
        }
        let mut rng = Rng::with_seed(1);
        let text_pool =
            (0..TEXT_POOL_LEN + encoded.len()).map(|_| rng.alphanumeric() as u8).collect();
        Ok(Self { encoded, holes, text_pool, rng, numbers: Vec::new(), commands: templates.len() })
    }

    pub fn pass_len(&self) -> usize {
        self.encoded.len()
    }

    /// Makes these requests differ from those with another `stream`.
    pub fn reseed(&mut self, stream: u64) {
        self.rng.seed(stream + 2);
    }

    /// How many passes it takes to count through every combination of the counted numbers.
    pub fn combinations(&self) -> u64 {
        let size = |hole: &Hole| match &hole.filler {
            Filler::Number { values, is_counted: true } => values.end - values.start,
            _ => 1,
        };
        self.holes.iter().map(size).product()
    }

    /// Makes `batch` hold `passes` passes. Numbers are random, unless `count_from` says which combination is next.
    pub fn refill(&mut self, batch: &mut Vec<u8>, passes: usize, count_from: Option<u64>) {
        if batch.len() != passes * self.encoded.len() {
            *batch = self.encoded.repeat(passes);
        }
        for (index, pass) in batch.chunks_exact_mut(self.encoded.len()).enumerate() {
            let mut counter = count_from.map(|first| first + index as u64);
            self.numbers.clear();
            for Hole { place, filler } in &self.holes {
                let hole = &mut pass[place.clone()];
                let mut rest = match (filler, &mut counter) {
                    (Filler::Text, _) => {
                        hole.copy_from_slice(
                            &self.text_pool[self.rng.usize(..TEXT_POOL_LEN)..][..hole.len()],
                        );
                        continue;
                    }
                    (Filler::Same(position), _) => self.numbers[*position],
                    (Filler::Number { values, is_counted: true }, Some(counter)) => {
                        let number = values.start + *counter % (values.end - values.start);
                        *counter /= values.end - values.start;
                        *self.numbers.push_mut(number)
                    }
                    (Filler::Number { values, .. }, _) => {
                        *self.numbers.push_mut(self.rng.u64(values.clone()))
                    }
                };
                for digit in hole.iter_mut().rev() {
                    *digit = b'0' + (rest % 10) as u8;
                    rest /= 10;
                }
            }
        }
    }
}

/// A template's words, with those between `N(` and `)` repeated N times.
fn words(template: &str) -> Result<Vec<&str>> {
    let (mut words, mut open) = (Vec::new(), None);
    for word in template.split_whitespace() {
        if let Some(times) = word.strip_suffix('(').and_then(|times| times.parse().ok()) {
            open = Some((words.len(), times));
        } else if word == ")" {
            let (start, times) = open.take().context("`)` has no `N(`")?;
            let group: Vec<&str> = words.split_off(start);
            words.extend(group.repeat(times));
        } else {
            words.push(word);
        }
    }
    Ok(words)
}

/// An argument, with room for its holes.
fn parse_word(word: &str, number_widths: &mut Vec<usize>) -> (Vec<u8>, Vec<Hole>) {
    let (mut arg, mut holes) = (Vec::new(), Vec::new());
    for piece in word.split_inclusive('}') {
        let braces = piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{'));
        let hole =
            braces.and_then(|(before, inside)| Some((before, parse_hole(inside, number_widths)?)));
        arg.extend(percent_decode_str(hole.as_ref().map_or(piece, |(before, _)| before)));
        if let Some((_, (filler, width))) = hole {
            holes.push(Hole { place: arg.len()..arg.len() + width, filler });
            arg.resize(arg.len() + width, 0);
        }
    }
    (arg, holes)
}

/// A filler and its width; `None` for anything else in braces, such as a hash tag.
fn parse_hole(inside: &str, number_widths: &mut Vec<usize>) -> Option<(Filler, usize)> {
    if let Some(nth) = inside.strip_prefix('=') {
        let position = nth.parse().unwrap_or(number_widths.len()).checked_sub(1)?;
        return Some((Filler::Same(position), *number_widths.get(position)?));
    }
    if let Some(width) = inside.strip_prefix('*') {
        return Some((Filler::Text, width.parse().ok()?));
    }
    let range = inside.trim_start_matches('~');
    let (start, end) = range.split_once("..").unwrap_or(("0", range));
    let values: Range<u64> = start.parse().ok()?..end.parse().ok()?;
    let width = values.clone().next_back()?.to_string().len();
    number_widths.push(width);
    Some((Filler::Number { values, is_counted: range == inside }, width))
}

#[cfg(test)]
mod tests {
    use keelkv_tests::harness::encode_command;

    use super::*;

    #[test]
    fn a_fill_counts_through_every_combination() {
        let mut requests = Requests::new(&["HSET {tag}{2} {9..11} {=}".into()]).unwrap();
        assert_eq!(requests.combinations(), 4);
        let (mut batch, mut expected) = (Vec::new(), Vec::new());
        requests.refill(&mut batch, 4, Some(0));
        for (key, field) in [("{tag}0", "09"), ("{tag}1", "09"), ("{tag}0", "10"), ("{tag}1", "10")]
        {
            encode_command(&mut expected, &["HSET", key, field, field]);
        }
        assert_eq!(batch, expected);
    }

    #[test]
    fn expands_groups_escapes_and_earlier_numbers() {
        let templates = ["A {7..8} {30..31}", "B 2( {=1} a%20%00{=} )"].map(String::from);
        let (mut batch, mut expected) = (Vec::new(), Vec::new());
        Requests::new(&templates).unwrap().refill(&mut batch, 1, None);
        encode_command(&mut expected, &["A", "7", "30"]);
        encode_command(&mut expected, &["B", "7", "a \x0030", "7", "a \x0030"]);
        assert_eq!(batch, expected);
    }
}

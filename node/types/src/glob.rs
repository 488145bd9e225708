//! Redis's glob patterns: `*`, `?`, `[a-z]`, `[^a]` and `\`, over bytes.

#[derive(Clone, Copy)]
pub struct Pattern<'a> {
    text: &'a [u8],
    ignore_case: bool,
    /// Where its `*` is, if that is known to be all that is special in it.
    only_star: Option<usize>,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, ignore_case: false, only_star: None }
    }

    /// Takes a look at the text first, which pays over many matches.
    pub fn for_many(text: &'a [u8]) -> Self {
        let mut special = (0..text.len()).filter(|&at| b"*?[\\".contains(&text[at]));
        let only_star = special.next().filter(|&at| text[at] == b'*' && special.next().is_none());
        Self { only_star, ..Self::new(text) }
    }

    pub fn ignoring_case(text: &'a [u8]) -> Self {
        Self { text, ignore_case: true, only_star: None }
    }

    pub fn text(&self) -> &'a [u8] {
        self.text
    }

    #[inline]
    pub fn matches(&self, subject: &[u8]) -> bool {
        let Some(star) = self.only_star else { return self.matches_by_steps(subject) };
        let (start, end) = (&self.text[..star], &self.text[star + 1..]);
        // These are a few bytes, for which a call to compare them costs more than a loop.
        subject.len() >= start.len() + end.len()
            && end.iter().rev().zip(subject.iter().rev()).all(|(a, b)| a == b)
            && start.iter().zip(subject).all(|(a, b)| a == b)
    }

    /// Only the latest `*` is ever retried, so the time is at most the product of the lengths.
    fn matches_by_steps(&self, mut subject: &[u8]) -> bool {
        if subject.is_empty() {
            return matches!(self.text, b"" | b"*"); // in Redis, not even `**` matches it
        }
        let mut pattern = self.text;
        let mut retry: Option<(&[u8], &[u8])> = None;
        while let [byte, rest @ ..] = subject {
            if let [b'*', after @ ..] = pattern {
                if after.is_empty() {
                    return true;
                }
                (pattern, retry) = (after, Some((after, subject)));
            } else if let Some(after) = self.match_one(pattern, self.fold(*byte)) {
                (pattern, subject) = (after, rest);
            } else if let Some((after_star, [_, skipped @ ..])) = retry {
                (pattern, subject, retry) = (after_star, skipped, Some((after_star, skipped)));
            } else {
                return false;
            }
        }
        pattern.iter().all(|&byte| byte == b'*')
    }

    /// What follows the pattern's first element, if that matches `byte`.
    fn match_one(&self, pattern: &'a [u8], byte: u8) -> Option<&'a [u8]> {
        let (matched, rest) = match pattern {
            [] => return None,
            [b'?', rest @ ..] => (true, rest),
            [b'[', b'^', class @ ..] => {
                let (matched, rest) = self.match_class(class, byte);
                (!matched, rest)
            }
            [b'[', class @ ..] => self.match_class(class, byte),
            [b'\\', literal, rest @ ..] | [literal, rest @ ..] => {
                (self.fold(*literal) == byte, rest)
            }
        };
        matched.then_some(rest)
    }

    fn match_class(&self, mut class: &'a [u8], byte: u8) -> (bool, &'a [u8]) {
        let mut matched = false;
        loop {
            let (from, to, rest) = match class {
                [] => return (matched, class),
                [b'\\', literal, rest @ ..] => (literal, literal, rest),
                [b']', rest @ ..] => return (matched, rest),
                [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
                [literal, rest @ ..] => (literal, literal, rest),
            };
            matched |= (self.fold(*from)..=self.fold(*to)).contains(&byte);
            class = rest;
        }
    }

    fn fold(&self, byte: u8) -> u8 {
        if self.ignore_case { byte.to_ascii_lowercase() } else { byte }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_at_the_text_changes_no_match() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text = |letters: &[u8]| -> Vec<u8> {
            (0..rng.usize(..5)).map(|_| letters[rng.usize(..letters.len())]).collect()
        };
        for _ in 0..5000 {
            let (pattern, subject) = (text(br"aabb**?[\"), text(b"ab*"));
            let expected = Pattern::new(&pattern).matches(&subject);
            assert_eq!(Pattern::for_many(&pattern).matches(&subject), expected);
        }
    }

    #[test]
    fn patterns_match_as_documented() {
        for (pattern, matching, other) in [
            ("h?llo", "hallo", "hllo"),
            ("h*o*", "hoho", "hah"),
            ("*ab", "aaab", "aba"),
            ("[z-a]x", "mx", "Ax"),
            ("[^e]", "a", "e"),
            (r"\*[\]]", "*]", "a]"),
            ("[ab", "b", "["),
            (r"a\", r"a\", "a"),
        ] {
            let pattern = Pattern::new(pattern.as_bytes());
            assert!(
                pattern.matches(matching.as_bytes()) && !pattern.matches(other.as_bytes()),
                "{matching}"
            );
        }
        assert!(Pattern::ignoring_case(b"MAX*").matches(b"maxmemory"));
        assert!(!Pattern::new(&b"a*".repeat(200)).matches(&[b'a'; 199]));
    }
}

//! The list of an AOF's files, in the form that Redis 7 introduced.

use std::fmt;

use keelkv_wire::inline::split_words;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub name: String,
    pub number: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub base: Option<Part>,
    /// In the order in which they are replayed.
    pub increments: Vec<Part>,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {reason}")]
pub struct ManifestError {
    line: usize,
    reason: &'static str,
}

impl Manifest {
    pub fn parse(text: &[u8]) -> Result<Self, ManifestError> {
        let mut manifest = Self::default();
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        for (index, line) in text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).enumerate() {
            if !line.is_empty() && !line.starts_with(b"#") {
                manifest
                    .add_line(line)
                    .map_err(|reason| ManifestError { line: index + 1, reason })?;
            }
        }
        let is_empty = manifest.parts().next().is_none();
        if is_empty {
            Err(ManifestError { line: 1, reason: "no file is listed" })
        } else {
            Ok(manifest)
        }
    }

    pub fn parts(&self) -> impl DoubleEndedIterator<Item = &Part> {
        self.base.iter().chain(&self.increments)
    }

    /// The number of the increment that would follow these files.
    pub fn next_number(&self) -> u64 {
        self.parts().map(|part| part.number).max().unwrap_or(0) + 1
    }

    fn add_line(&mut self, line: &[u8]) -> Result<(), &'static str> {
        let words = split_words(line).map_err(|_| "a quote is not closed")?;
        let value = |name: &str| {
            let [_, value] = words
                .as_chunks()
                .0
                .iter()
                .find(|[key, _]| key.eq_ignore_ascii_case(name.as_bytes()))?;
            str::from_utf8(value).ok()
        };
        let name = value("file")
            .filter(|name| is_file_name(name))
            .ok_or("a file name is missing, or is a path")?;
        let number = value("seq").and_then(|number| number.parse::<u32>().ok());
        let part = Part {
            name: name.into(),
            number: number.ok_or("a sequence number is missing")?.into(),
        };
        match value("type").map(str::to_ascii_lowercase).as_deref() {
            Some("b") if self.base.is_some() => return Err("there is a second base"),
            Some("b") => self.base = Some(part),
            Some("i") if self.increments.last().is_some_and(|last| last.number >= part.number) => {
                return Err("the increments are out of order");
            }
            Some("i") => self.increments.push(part),
            Some("h") => {} // replaced, and not yet removed
            _ => return Err("the file's type is missing or unknown"),
        }
        Ok(())
    }
}

pub fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', '\0'])
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = self.base.iter().map(|_| 'b').chain(std::iter::repeat('i'));
        self.parts().zip(kinds).try_for_each(|(Part { name, number }, kind)| {
            let escaped = name.as_bytes().escape_ascii().to_string();
            let quote = if escaped != *name || name.contains(' ') { "\"" } else { "" };
            writeln!(f, "file {quote}{escaped}{quote} seq {number} type {kind}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_survives_and_an_edited_file_reads_the_same() {
        let part = |name: &str, number| Part { name: name.into(), number };
        let increments = vec![part("with space", 1), part("é \"'\n", 4)];
        let manifest = Manifest { base: Some(part("a.1.base.rdb", 1)), increments };
        let text = manifest.to_string();
        let edited =
            format!("# note\n\nfile old seq 1 type h\n{text}").replace('\n', " startoffset 9\r\n");
        for text in [text, edited.replace("\n startoffset 9", "\n")] {
            assert_eq!(Manifest::parse(text.as_bytes()).unwrap(), manifest);
        }
    }

    #[test]
    fn a_doubtful_list_is_refused() {
        for text in [
            "",
            "file ../a seq 1 type b",
            "file a seq 1",
            "file a seq 1 type b\nfile b seq 2 type b",
            "file a seq 2 type i\nfile b seq 2 type i",
        ] {
            assert!(Manifest::parse(text.as_bytes()).is_err(), "{text}");
        }
    }
}

//! Splits a line into words with Redis's quoting rules, for inline commands and config files.

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unbalanced quotes")]
pub struct UnbalancedQuotes;

pub fn split_words(mut line: &[u8]) -> Result<Vec<Vec<u8>>, UnbalancedQuotes> {
    let mut words = Vec::new();
    loop {
        line = &line[line.iter().take_while(|&&byte| is_space(byte)).count()..];
        if line.is_empty() {
            return Ok(words);
        }
        let plain = line.iter().take_while(|byte| !b" \n\r\t\"'".contains(byte)).count();
        let mut word = line[..plain].to_vec();
        line = &line[plain..];
        if let [quote @ (b'"' | b'\''), rest @ ..] = line {
            line = unquote(*quote, rest, &mut word)?;
        }
        words.push(word);
    }
}

/// Reads up to the closing quote, which must end the word, and returns what follows it.
fn unquote<'a>(
    quote: u8,
    mut text: &'a [u8],
    word: &mut Vec<u8>,
) -> Result<&'a [u8], UnbalancedQuotes> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, rest) = match (quote, text) {
            (b'"', [b'\\', b'x', high, low, rest @ ..])
                if let Some((high, low)) = hex(high).zip(hex(low)) =>
            {
                (high << 4 | low, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => {
                let control = b"nrtba".iter().position(|letter| letter == escaped);
                (control.map_or(*escaped, |index| b"\n\r\t\x08\x07"[index]), rest)
            }
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) if *byte != quote => (*byte, rest),
            (_, [_, rest @ ..]) if rest.first().is_none_or(|&next| is_space(next)) => {
                return Ok(rest);
            }
            _ => return Err(UnbalancedQuotes),
        };
        word.push(byte);
        text = rest;
    }
}

fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_group_and_escape() {
        let words = split_words(br#" set  k"a b\x41\n\"" 'it\'s\n' "" "#).unwrap();
        assert_eq!(words, [&b"set"[..], b"ka bA\n\"", b"it's\\n", b""]);
        for line in [r#""open"#, "'open", r#""a"b"#] {
            assert_eq!(split_words(line.as_bytes()), Err(UnbalancedQuotes));
        }
    }
}

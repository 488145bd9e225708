//! `cjson.decode`.

use keelkv_types::number::parse_f64_leniently;

use super::{ARRAY_MARK, ESCAPES, ON, Setting, Settings, expect_one_argument};
use crate::vm::{Lua, Outcome, Raise};

pub fn decode(lua: Lua<'_>) -> Outcome<i32> {
    expect_one_argument(lua)?;
    let text = lua.expect_bytes(1)?;
    if text.first_chunk::<2>().is_some_and(|start| start.contains(&0)) {
        return Err(lua.error("JSON parser does not support UTF-16 or UTF-32"));
    }
    let settings = Settings::of(lua);
    let mut decoder = Decoder { lua, settings, text, at: 0, token_at: 0, unescaped: Vec::new() };
    let token = decoder.token();
    decoder.value(token, 0)?;
    match decoder.token() {
        Token::Mark(0) => Ok(1),
        other => Err(decoder.unexpected("the end", other)),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    /// Punctuation, or 0 at the end.
    Mark(u8),
    /// A value that has been pushed, by the name that errors give it.
    Scalar(&'static str),
    Invalid(&'static str),
}

const STRING: Token = Token::Scalar("T_STRING");

struct Decoder<'a> {
    lua: Lua<'a>,
    settings: Settings,
    text: &'a [u8],
    at: usize,
    /// Where the latest token starts, or where it is wrong.
    token_at: usize,
    unescaped: Vec<u8>,
}

impl Decoder<'_> {
    fn value(&mut self, token: Token, depth: usize) -> Outcome {
        self.lua.step(0)?;
        let is_array = match token {
            Token::Scalar(_) => return Ok(()),
            Token::Mark(mark @ (b'[' | b'{')) => mark == b'[',
            _ => return Err(self.unexpected("value", token)),
        };
        let (lua, depth) = (self.lua, depth + 1);
        if depth > self.settings.depth(Setting::DecodeDepth) || !lua.reserve(3) {
            return Err(lua.error(format!(
                "Found too many nested data structures ({depth}) at character {}",
                self.at
            )));
        }
        lua.push_table(0, 0);
        if is_array && self.settings.get(Setting::MarkArrays) == ON {
            lua.push_field(Lua::REGISTRY, ARRAY_MARK);
            lua.set_metatable(-2);
        }
        self.members(is_array, depth)
    }

    fn members(&mut self, is_array: bool, depth: usize) -> Outcome {
        let (end, expected) = match is_array {
            true => (Token::Mark(b']'), "comma or array end"),
            false => (Token::Mark(b'}'), "comma or object end"),
        };
        let (mut token, mut position) = (self.token(), 0);
        if token == end {
            return Ok(());
        }
        loop {
            position += 1;
            if is_array {
                self.value(token, depth)?;
                self.lua.set_element(-2, position);
            } else {
                self.pair(token, depth)?;
            }
            match self.token() {
                Token::Mark(b',') => token = self.token(),
                found if found == end => return Ok(()),
                found => return Err(self.unexpected(expected, found)),
            }
        }
    }

    fn pair(&mut self, key: Token, depth: usize) -> Outcome {
        if key != STRING {
            return Err(self.unexpected("object key string", key));
        }
        let token = match self.token() {
            Token::Mark(b':') => self.token(),
            found => return Err(self.unexpected("colon", found)),
        };
        self.value(token, depth)?;
        self.lua.set(-3);
        Ok(())
    }

    fn token(&mut self) -> Token {
        while matches!(self.text.get(self.at), Some(b' ' | b'\t' | b'\n' | b'\r')) {
            self.at += 1;
        }
        self.token_at = self.at;
        let (lua, rest) = (self.lua, &self.text[self.at..]);
        let (len, token) = match rest {
            [] | [0, ..] => (0, Token::Mark(0)),
            &[mark @ (b'{' | b'}' | b'[' | b']' | b',' | b':'), ..] => (1, Token::Mark(mark)),
            [b'"', ..] => return self.string().map_or_else(Token::Invalid, |()| STRING),
            [b't', b'r', b'u', b'e', ..] | [b'f', b'a', b'l', b's', b'e', ..] => {
                lua.push_bool(rest[0] == b't');
                (4 + usize::from(rest[0] == b'f'), Token::Scalar("T_BOOLEAN"))
            }
            [b'n', b'u', b'l', b'l', ..] => {
                lua.push_null();
                (4, Token::Scalar("T_NULL"))
            }
            _ => match scan_number(rest, self.settings.get(Setting::DecodeInvalid) == ON) {
                Ok((number, len)) => {
                    lua.push_number(number);
                    (len, Token::Scalar("T_NUMBER"))
                }
                Err(reason) => (0, Token::Invalid(reason)),
            },
        };
        self.at += len;
        token
    }

    fn string(&mut self) -> Result<(), &'static str> {
        let start = self.at;
        self.unescaped.clear();
        self.at += 1;
        loop {
            let rest = &self.text[self.at..];
            let len = memchr::memchr3(b'"', b'\\', 0, rest).unwrap_or(rest.len());
            self.unescaped.extend(&rest[..len]);
            self.token_at = self.at + len;
            self.at += len
                + match &rest[len..] {
                    [b'"', ..] => 1,
                    escape @ [b'\\', b'u', ..] => {
                        let (character, len) =
                            unicode_escape(escape).ok_or("invalid unicode escape code")?;
                        self.unescaped.extend(character.encode_utf8(&mut [0; 4]).bytes());
                        len
                    }
                    [b'\\', after @ ..] => {
                        let known =
                            ESCAPES.iter().find(|(letter, _)| after.first() == Some(letter));
                        self.unescaped.push(known.ok_or("invalid escape code")?.1);
                        2
                    }
                    _ => return Err("unexpected end of string"),
                };
            if rest[len] == b'"' {
                self.token_at = start;
                self.lua.push_bytes(&self.unescaped);
                return Ok(());
            }
        }
    }

    fn unexpected(&self, expected: &str, token: Token) -> Raise {
        let found = match token {
            Token::Scalar(name) | Token::Invalid(name) => name,
            Token::Mark(b'{') => "T_OBJ_BEGIN",
            Token::Mark(b'}') => "T_OBJ_END",
            Token::Mark(b'[') => "T_ARR_BEGIN",
            Token::Mark(b']') => "T_ARR_END",
            Token::Mark(b',') => "T_COMMA",
            Token::Mark(b':') => "T_COLON",
            Token::Mark(_) => "T_END",
        };
        let position = self.token_at + 1;
        self.lua.error(format!("Expected {expected} but found {found} at character {position}"))
    }
}

/// A `\uXXXX`, or a pair of them, and its length.
fn unicode_escape(text: &[u8]) -> Option<(char, usize)> {
    let unit = |escape: &[u8; 6]| {
        let digits = escape.strip_prefix(b"\\u")?;
        digits
            .iter()
            .try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
    };
    let character = char::decode_utf16(text.as_chunks().0.iter().map_while(unit)).next()?.ok()?;
    Some((character, 6 * character.len_utf16()))
}

/// The number at the start of `text`, and its length. It may take any form that C's `strtod` does,
/// unless `is_lenient` is off.
fn scan_number(text: &[u8], is_lenient: bool) -> Result<(f64, usize), &'static str> {
    let sign = usize::from(matches!(text[0], b'-' | b'+'));
    let starts = |word: &str| {
        text.get(sign..sign + word.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
    };
    let word = ["infinity", "inf", "nan"].into_iter().find(|word| starts(word));
    let is_padded = starts("0") && text.get(sign + 1).is_some_and(u8::is_ascii_digit);
    let is_irregular = text[0] == b'+' || word.is_some() || starts("0x") || is_padded;
    let looks_regular = matches!(text[0], b'-' | b'0'..=b'9');
    if !(looks_regular || is_irregular && is_lenient) {
        return Err("invalid token");
    }
    let len = sign + word.map_or_else(|| numeral_len(&text[sign..]), str::len);
    let number = match word {
        Some("nan") => Some(f64::NAN),
        _ => parse_f64_leniently(&text[..len]).filter(|_| len > sign),
    };
    number
        .filter(|_| is_lenient || !is_irregular)
        .map(|number| (number, len))
        .ok_or("invalid number")
}

fn numeral_len(text: &[u8]) -> usize {
    let is_hex = match text {
        [b'0', b'x' | b'X', b'.', digit, ..] | [b'0', b'x' | b'X', digit, ..] => {
            digit.is_ascii_hexdigit()
        }
        _ => false,
    };
    let (start, radix, exponent) = if is_hex { (2, 16, b'p') } else { (0, 10, b'e') };
    let after_digits = |from: usize, radix| {
        from + text[from..].iter().take_while(|&&byte| char::from(byte).is_digit(radix)).count()
    };
    let mut end = after_digits(start, radix);
    if text.get(end) == Some(&b'.') {
        end = after_digits(end + 1, radix);
    }
    if text.get(end).is_some_and(|byte| byte.eq_ignore_ascii_case(&exponent)) {
        let digits = end + 1 + usize::from(matches!(text.get(end + 1), Some(b'+' | b'-')));
        end = Some(after_digits(digits, 10)).filter(|&after| after > digits).unwrap_or(end);
    }
    end
}

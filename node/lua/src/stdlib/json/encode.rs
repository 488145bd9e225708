//! `cjson.encode`.

use keelkv_wire::double;

use super::{ARRAY_MARK, AS_NULL, OFF, Setting, Settings, expect_one_argument};
use crate::stdlib::seal;
use crate::vm::{Index, Lua, Outcome, Raise, Type};

pub fn encode(lua: Lua<'_>) -> Outcome<i32> {
    expect_one_argument(lua)?;
    let mut encoder = Encoder { lua, settings: Settings::of(lua), out: Vec::with_capacity(256) };
    encoder.value(0)?;
    lua.push_bytes(encoder.out);
    Ok(1)
}

struct Encoder<'a> {
    lua: Lua<'a>,
    settings: Settings,
    out: Vec<u8>,
}

impl Encoder<'_> {
    /// The one on top of the stack.
    fn value(&mut self, depth: usize) -> Outcome {
        let lua = self.lua;
        lua.step(self.out.len())?;
        match lua.kind(-1) {
            Type::String => self.string(-1)?,
            Type::Number => self.number(-1)?,
            Type::Boolean => {
                self.out.extend(if lua.is_true(-1) { "true" } else { "false" }.bytes())
            }
            Type::Nil | Type::Null => self.out.extend(b"null"),
            Type::Table => self.table(depth + 1)?,
            _ => return Err(self.refuse(-1, "type not supported")),
        }
        Ok(())
    }

    fn string(&mut self, index: Index) -> Outcome {
        let mut text = self.lua.bytes(index).unwrap_or_default();
        let is_special = |&byte: &u8| byte < b' ' || matches!(byte, b'"' | b'\\' | b'/' | 0x7F);
        self.out.push(b'"');
        while let Some(at) = text.iter().position(is_special) {
            self.lua.step(self.out.len())?;
            self.out.extend(&text[..at]);
            match super::ESCAPES.iter().find(|(_, byte)| *byte == text[at]) {
                Some(&(letter, _)) => self.out.extend([b'\\', letter]),
                None => self.out.extend(format!("\\u{:04x}", text[at]).bytes()),
            }
            text = &text[at + 1..];
        }
        self.out.extend(text);
        self.out.push(b'"');
        Ok(())
    }

    fn number(&mut self, index: Index) -> Outcome {
        let number = self.lua.number(index).unwrap_or_default();
        let precision = self.settings.get(Setting::Precision);
        match self.settings.get(Setting::EncodeInvalid) {
            OFF if !number.is_finite() => return Err(self.refuse(index, "must not be NaN or Inf")),
            AS_NULL if !number.is_finite() => self.out.extend(b"null"),
            _ => self.out.extend(double::Buffer::new().format_general(number, precision)),
        }
        Ok(())
    }

    fn table(&mut self, depth: usize) -> Outcome {
        let (lua, table) = (self.lua, self.lua.top());
        if depth > self.settings.depth(Setting::EncodeDepth) || !lua.reserve(3) {
            return Err(lua.error(format!("Cannot serialise, excessive nesting ({depth})")));
        }
        let Some(len) = self.array_len(table)? else { return self.object(table, depth) };
        self.out.push(b'[');
        for position in 1..=len {
            self.out.extend((position > 1).then_some(b','));
            lua.push_element(table, position);
            self.value(depth)?;
            lua.pop(1);
        }
        self.out.push(b']');
        Ok(())
    }

    fn object(&mut self, table: Index, depth: usize) -> Outcome {
        let (lua, mut separator) = (self.lua, None);
        self.out.push(b'{');
        lua.for_each(table, || {
            self.out.extend(separator.replace(b','));
            match lua.kind(-2) {
                Type::String => self.string(-2)?,
                Type::Number => {
                    self.out.push(b'"');
                    self.number(-2)?;
                    self.out.push(b'"');
                }
                _ => return Err(self.refuse(-2, "table key must be a number or string")),
            }
            self.out.push(b':');
            self.value(depth)
        })?;
        self.out.push(b'}');
        Ok(())
    }

    /// `None` if the table is to be an object.
    fn array_len(&self, table: Index) -> Outcome<Option<i32>> {
        let lua = self.lua;
        if lua.push_metatable(table) {
            seal::push_real(lua, table + 1);
            lua.push_field(-1, ARRAY_MARK);
            let is_marked = lua.is_true(-1);
            lua.set_top(table);
            if is_marked {
                return Ok(Some(lua.len(table) as i32));
            }
        }
        let (mut count, mut highest) = (0.0, 0.0f64);
        lua.for_each(table, || {
            count += 1.0;
            highest = highest.max(lua.position_at(-2).unwrap_or(f64::INFINITY));
            lua.step(0)
        })?;
        if count == 0.0 || highest > i32::MAX.into() {
            return Ok(None);
        }
        let [ratio, safe] = [Setting::SparseRatio, Setting::SparseSafe]
            .map(|limit| f64::from(self.settings.get(limit)));
        if ratio == 0.0 || highest <= count * ratio || highest <= safe {
            return Ok(Some(highest as i32));
        }
        match self.settings.get(Setting::ConvertSparse) {
            OFF => Err(self.refuse(table, "excessively sparse array")),
            _ => Ok(None),
        }
    }

    fn refuse(&self, index: Index, reason: &str) -> Raise {
        self.lua.error(format!("Cannot serialise {}: {reason}", self.lua.kind(index).name()))
    }
}

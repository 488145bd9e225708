//! What a script or function declares about itself.

use keelkv_engine::spec::Flags;
use keelkv_engine::{Error, Result};
use keelkv_wire::inline::split_words;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ScriptFlags: u8 {
        const NO_WRITES = 1;
        const ALLOW_OOM = 1 << 1;
        const ALLOW_STALE = 1 << 2;
        const NO_CLUSTER = 1 << 3;
        const ALLOW_CROSS_SLOT = 1 << 4;
        /// It has no `#!` line, so each of its commands is judged when it is called.
        const UNDECLARED = 1 << 5;
    }
}

const NAMES: [(&str, ScriptFlags); 5] = [
    ("no-writes", ScriptFlags::NO_WRITES),
    ("allow-oom", ScriptFlags::ALLOW_OOM),
    ("allow-stale", ScriptFlags::ALLOW_STALE),
    ("no-cluster", ScriptFlags::NO_CLUSTER),
    ("allow-cross-slot-keys", ScriptFlags::ALLOW_CROSS_SLOT),
];

impl ScriptFlags {
    pub fn named(name: &[u8]) -> Option<Self> {
        NAMES.iter().find(|(known, _)| known.as_bytes() == name).map(|&(_, flag)| flag)
    }

    pub fn names(self) -> Vec<&'static str> {
        NAMES.iter().filter(|(_, flag)| self.contains(*flag)).map(|&(name, _)| name).collect()
    }

    /// The flags of a command that is admitted as such a script is.
    #[inline]
    pub fn as_command(self, read_only: bool) -> Flags {
        if self.contains(Self::UNDECLARED) {
            return Flags::STALE | if read_only { Flags::empty() } else { Flags::MAY_REPLICATE };
        }
        let mut flags = Flags::empty();
        flags.set(Flags::WRITE, !self.contains(Self::NO_WRITES));
        flags.set(Flags::DENYOOM, !self.intersects(Self::NO_WRITES | Self::ALLOW_OOM));
        flags.set(Flags::STALE, self.contains(Self::ALLOW_STALE));
        flags
    }

    /// The flags in the first line of a script for EVAL.
    pub fn of_script(source: &[u8]) -> Result<Self> {
        if !source.starts_with(b"#!") {
            return Ok(Self::UNDECLARED | Self::ALLOW_CROSS_SLOT);
        }
        let line = first_line(source).ok_or(Error::new("ERR Invalid script shebang"))?;
        let words = split_words(line).unwrap_or_default();
        let (engine, options) =
            words.split_first().ok_or(Error::new("ERR Invalid engine in script shebang"))?;
        if engine != b"#!lua" {
            return Err(Error::join(&[b"ERR Unexpected engine in script shebang: ", engine]));
        }
        let mut flags = Self::empty();
        for option in options {
            let names = (option.strip_prefix(b"flags="))
                .ok_or_else(|| Error::join(&[b"ERR Unknown lua shebang option: ", option]))?;
            for name in names.split(|&byte| byte == b',').filter(|_| !names.is_empty()) {
                flags |= Self::named(name).ok_or_else(|| {
                    Error::join(&[b"ERR Unexpected flag in script shebang: ", name])
                })?;
            }
        }
        Ok(flags)
    }
}

/// Without its line feed; `None` if it has none.
pub fn first_line(source: &[u8]) -> Option<&[u8]> {
    memchr::memchr(b'\n', source).map(|end| &source[..end])
}

/// What follows a `#!` line. The line feed stays, so that errors name the right lines.
pub fn code_of(source: &[u8]) -> &[u8] {
    let header = first_line(source).filter(|line| line.starts_with(b"#!"));
    &source[header.map_or(0, <[u8]>::len)..]
}

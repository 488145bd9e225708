//! Why a command did not do its work.

use std::borrow::Cow;
use std::fmt;

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, PartialEq, Eq)]
pub enum Error {
    /// The text of an error reply, starting with its code.
    Reply(Cow<'static, [u8]>),
    /// The command has not run, and will be tried again: it needs a lock that is held for long,
    /// or its slot is between owners.
    Stalled,
}

impl Error {
    pub const SYNTAX: Self = Self::new("ERR syntax error");
    pub const WRONG_TYPE: Self =
        Self::new("WRONGTYPE Operation against a key holding the wrong kind of value");
    pub const NOT_INTEGER: Self = Self::new("ERR value is not an integer or out of range");
    pub const NOT_FLOAT: Self = Self::new("ERR value is not a valid float");
    pub const NOT_POSITIVE: Self = Self::new("ERR value is out of range, must be positive");
    pub const OVERFLOW: Self = Self::new("ERR increment or decrement would overflow");
    pub const NO_SUCH_KEY: Self = Self::new("ERR no such key");
    pub const BAD_DB: Self = Self::new("ERR DB index is out of range");
    pub const CROSS_SLOT: Self = Self::new("CROSSSLOT Keys in request don't hash to the same slot");
    pub const BUSY_SCRIPT: Self = Self::new(
        "BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.",
    );
    pub const BUSY_FUNCTION: Self = Self::new(
        "BUSY Redis is busy running a script. You can only call FUNCTION KILL or SHUTDOWN NOSAVE.",
    );

    pub const fn new(text: &'static str) -> Self {
        Self::Reply(Cow::Borrowed(text.as_bytes()))
    }

    /// Joins the parts as they are, for texts that quote a client's bytes.
    pub fn join(parts: &[&[u8]]) -> Self {
        let mut text = parts.concat();
        // Redis trims line breaks from the end, and turns the others into spaces.
        while text.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
        Self::Reply(text.into())
    }

    pub fn arity(command: &str) -> Self {
        format!("ERR wrong number of arguments for '{command}' command").into()
    }

    pub fn text(&self) -> &[u8] {
        match self {
            Self::Reply(text) => text,
            Self::Stalled => b"TRYAGAIN The keys are locked by another command",
        }
    }
}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self::Reply(text.into_bytes().into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.text()))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

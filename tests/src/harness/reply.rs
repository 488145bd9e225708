//! Replies in a form that is easy to assert on.

use std::fmt;

use redis_protocol::resp2::types::OwnedFrame as Resp2;
use redis_protocol::resp3::types::OwnedFrame as Resp3;

/// A reply of either protocol. RESP3's extra types take their RESP2 shapes, apart from pushes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reply {
    Nil,
    Int(i64),
    /// A simple or bulk string.
    Text(Vec<u8>),
    Error(String),
    Array(Vec<Reply>),
    Push(Vec<Reply>),
}

impl Reply {
    #[track_caller]
    pub fn int(&self) -> i64 {
        let Self::Int(value) = self else { panic!("expected an integer, got {self:?}") };
        *value
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        let Self::Text(bytes) = self else { panic!("expected a string, got {self:?}") };
        bytes
    }

    #[track_caller]
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    #[track_caller]
    pub fn items(&self) -> &[Reply] {
        let (Self::Array(items) | Self::Push(items)) = self else {
            panic!("expected an array, got {self:?}")
        };
        items
    }

    /// The items of an array of strings.
    #[track_caller]
    pub fn texts(&self) -> Vec<String> {
        self.items().iter().map(Self::text).collect()
    }

    /// The error's message, if this is one.
    pub fn error(&self) -> Option<&str> {
        let Self::Error(message) = self else { return None };
        Some(message)
    }

    /// Whether this is an error that starts with `prefix`.
    pub fn is_error(&self, prefix: &str) -> bool {
        self.error().is_some_and(|message| message.starts_with(prefix))
    }

    /// The value of a `name:value` line, as in INFO and CLUSTER INFO.
    pub fn field(&self, name: &str) -> Option<String> {
        let Self::Text(bytes) = self else { return None };
        String::from_utf8_lossy(bytes)
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.into()))
    }
}

impl PartialEq<&str> for Reply {
    fn eq(&self, other: &&str) -> bool {
        matches!(self, Self::Text(bytes) if bytes == other.as_bytes())
    }
}

impl PartialEq<String> for Reply {
    fn eq(&self, other: &String) -> bool {
        *self == other.as_str()
    }
}

impl PartialEq<i64> for Reply {
    fn eq(&self, other: &i64) -> bool {
        *self == Self::Int(*other)
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nil => f.write_str("nil"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Text(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Error(message) => write!(f, "-{message}"),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::Push(items) => write!(f, ">{items:?}"),
        }
    }
}

impl From<Resp2> for Reply {
    fn from(frame: Resp2) -> Self {
        match frame {
            Resp2::Null => Self::Nil,
            Resp2::Integer(value) => Self::Int(value),
            Resp2::SimpleString(bytes) | Resp2::BulkString(bytes) => Self::Text(bytes),
            Resp2::Error(message) => Self::Error(message),
            Resp2::Array(items) => Self::Array(convert(items)),
        }
    }
}

impl From<Resp3> for Reply {
    fn from(frame: Resp3) -> Self {
        match frame {
            Resp3::Null => Self::Nil,
            Resp3::Number { data, .. } => Self::Int(data),
            Resp3::Boolean { data, .. } => Self::Int(data.into()),
            Resp3::Double { data, .. } => Self::Text(data.to_string().into()),
            Resp3::BlobString { data, .. }
            | Resp3::SimpleString { data, .. }
            | Resp3::BigNumber { data, .. }
            | Resp3::VerbatimString { data, .. }
            | Resp3::ChunkedString(data) => Self::Text(data),
            Resp3::SimpleError { data, .. } => Self::Error(data),
            Resp3::BlobError { data, .. } => Self::Error(String::from_utf8_lossy(&data).into()),
            Resp3::Array { data, .. } => Self::Array(convert(data)),
            Resp3::Push { data, .. } => Self::Push(convert(data)),
            // The decoder loses the order of sets and maps, so they come sorted.
            Resp3::Set { data, .. } => {
                let mut members = convert(data);
                members.sort();
                Self::Array(members)
            }
            Resp3::Map { data, .. } => {
                let mut pairs: Vec<[Self; 2]> =
                    data.into_iter().map(|(key, value)| [key.into(), value.into()]).collect();
                pairs.sort();
                Self::Array(pairs.concat())
            }
            Resp3::Hello { .. } => Self::Error("the server sent a HELLO request".into()),
        }
    }
}

fn convert(frames: impl IntoIterator<Item: Into<Reply>>) -> Vec<Reply> {
    frames.into_iter().map(Into::into).collect()
}

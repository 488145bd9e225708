//! The kinds of value that a setting can have, and the macros that declare settings.

use std::fmt::Display;
use std::ops::RangeInclusive;

pub trait Value: Sized {
    /// The value may be several words, which `parse` gets joined by spaces.
    const IS_LIST: bool = false;
    /// A second line in one source adds to the first.
    const ACCUMULATES: bool = false;

    fn parse(text: &str) -> Result<Self, String>;
    fn render(&self) -> String;

    /// For a value of which `text` may give only a part.
    fn changed_by(&self, text: &str) -> Result<Self, String> {
        Self::parse(text)
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        let index = ["no", "yes"].iter().position(|word| word.eq_ignore_ascii_case(text));
        index.map(|index| index == 1).ok_or_else(|| "argument must be 'yes' or 'no'".into())
    }

    fn render(&self) -> String {
        if *self { "yes" } else { "no" }.into()
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn render(&self) -> String {
        self.clone()
    }
}

impl Value for Option<std::net::IpAddr> {
    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty())
            .then(|| text.parse().map_err(|_| "argument must be an IP address".into()))
            .transpose()
    }

    fn render(&self) -> String {
        self.map_or_else(String::new, |address| address.to_string())
    }
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                let number = keelkv_types::number::parse_i64(text.as_bytes());
                let number = number.ok_or("argument couldn't be parsed into an integer")?;
                let max = i64::try_from(Self::MAX).unwrap_or(i64::MAX);
                check_range(&number, Self::MIN as i64..=max).map(|()| number as Self)
            }

            fn render(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
integers!(u8 u16 u32 u64 usize i32 i64);

pub(super) fn check_range<T: PartialOrd + Display>(
    value: &T,
    range: RangeInclusive<T>,
) -> Result<(), String> {
    if range.contains(value) {
        return Ok(());
    }
    Err(format!("argument must be between {} and {} inclusive", range.start(), range.end()))
}

/// A size, which may have a unit: `k` is 1,000 and `kb` is 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub usize);

impl Value for Bytes {
    fn parse(text: &str) -> Result<Self, String> {
        let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let factor = match unit.to_ascii_lowercase().as_str() {
            "" | "b" => Some(1),
            "k" => Some(1000),
            "kb" => Some(1 << 10),
            "m" => Some(1000 * 1000),
            "mb" => Some(1 << 20),
            "g" => Some(1000 * 1000 * 1000),
            "gb" => Some(1 << 30),
            _ => None,
        };
        let bytes = digits
            .parse::<usize>()
            .ok()
            .zip(factor)
            .and_then(|(count, factor)| count.checked_mul(factor));
        bytes.map(Self).ok_or_else(|| "argument must be a memory value".into())
    }

    fn render(&self) -> String {
        self.to_string()
    }
}

impl Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Words(pub Vec<String>);

impl Value for Words {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(text.split_whitespace().map(String::from).collect()))
    }

    fn render(&self) -> String {
        self.0.join(" ")
    }
}

/// Declares an enum whose variants are the words that a setting accepts.
macro_rules! choices {
    ($name:ident { $($variant:ident = $word:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),+ }

        impl $crate::config::Value for $name {
            fn parse(text: &str) -> Result<Self, String> {
                $(if text.eq_ignore_ascii_case($word) { return Ok(Self::$variant); })+
                Err(format!("argument(s) must be one of the following: {}", [$($word),+].join(", ")))
            }

            fn render(&self) -> String {
                match self { $(Self::$variant => $word.into()),+ }
            }
        }
    };
}
pub(crate) use choices;

/// Declares [`Config`](super::Config) and its table. CONFIG SET may change a `live` setting, and
/// not a `fixed` one. A `quiet` one is live too, and no part but the engine keeps a copy of it.
macro_rules! settings {
    ($(
        $(#[doc = $doc:literal])+
        $(quiet $quiet:ident)? $(live $live:ident)? $(fixed $fixed:ident)?
        $($name:literal)|+ : $type:ty = $default:literal $(, $range:expr)?;
    )+) => {
        /// Its own fields are the quiet settings, and it dereferences to the rest.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Config {
            $($(pub $quiet: $type,)?)+
            pub(super) base: std::sync::Arc<Base>,
        }

        #[derive(Clone, Debug, PartialEq)]
        pub struct Base {
            $($(pub $live: $type,)? $(pub $fixed: $type,)?)+
            pub directives: super::Directives,
        }

        impl Default for Config {
            fn default() -> Self {
                fn parse<T: Value>(text: &str) -> T {
                    T::parse(text).expect("a default is valid")
                }
                let base = Base {
                    $($($live: parse($default),)? $($fixed: parse($default),)?)+
                    directives: Default::default(),
                };
                Self { $($($quiet: parse($default),)?)+ base: base.into() }
            }
        }

        pub static SETTINGS: &[Setting] = &[$(Setting {
            names: &[$($name),+],
            default: $default,
            doc: concat!($($doc),+),
            live: stringify!($($fixed)?).is_empty(),
            is_list: <$type>::IS_LIST,
            accumulates: <$type>::ACCUMULATES,
            set: |config, text| {
                let value = config.$($quiet)?$($live)?$($fixed)?.changed_by(text)?;
                $(super::value::check_range(&value, $range)?;)?
                config.$($quiet)?$($live)?$($fixed)? = value;
                Ok(())
            },
            get: |config| config.$($quiet)?$($live)?$($fixed)?.render(),
        }),+];
    };
}
pub(super) use settings;

/// A file's permissions, in octal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileMode(pub u32);

impl Value for FileMode {
    fn parse(text: &str) -> Result<Self, String> {
        let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777);
        mode.map(Self).ok_or_else(|| "argument must be an octal number up to 777".into())
    }

    fn render(&self) -> String {
        format!("{:o}", self.0)
    }
}

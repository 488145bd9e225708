//! The kinds of value that only the settings about clients and statistics have.

use std::time::Duration;

use keelkv_engine::{Class, ClientKind};

use super::{Bytes, Value};

impl Value for Class {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn render(&self) -> String {
        self.to_string()
    }
}

/// How much may wait to be sent to a client. A size of 0 is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputLimit {
    pub hard_bytes: usize,
    pub soft_bytes: usize,
    /// How long the soft limit may be exceeded.
    pub patience: Duration,
}

/// Those of the classes in [`CLASSES`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutputLimits([OutputLimit; 3]);

const CLASSES: [(&str, ClientKind); 3] = [
    ("normal", ClientKind::Normal),
    ("slave", ClientKind::Replica),
    ("pubsub", ClientKind::PubSub),
];

impl OutputLimits {
    #[inline]
    pub fn of(&self, kind: ClientKind) -> OutputLimit {
        self.0[CLASSES.iter().position(|(_, known)| *known == kind).unwrap_or(0)]
    }
}

impl Value for OutputLimits {
    const IS_LIST: bool = true;
    const ACCUMULATES: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Self::default().changed_by(text)
    }

    fn changed_by(&self, text: &str) -> Result<Self, String> {
        let (words, mut limits) = (text.split_whitespace().collect::<Vec<_>>(), self.clone());
        let (groups, []) = words.as_chunks() else {
            return Err("Wrong number of arguments in buffer limit configuration.".into());
        };
        for [class, hard, soft, seconds] in groups {
            let kind = ClientKind::named(class.as_bytes());
            let index = CLASSES.iter().position(|(_, known)| Some(*known) == kind);
            let index =
                index.ok_or("Invalid client class specified in buffer limit configuration.")?;
            let (Ok(hard), Ok(soft), Ok(seconds)) =
                (Bytes::parse(hard), Bytes::parse(soft), u64::parse(seconds))
            else {
                return Err(
                    "Error in hard, soft or soft_seconds setting in buffer limit configuration."
                        .into(),
                );
            };
            limits.0[index] = OutputLimit {
                hard_bytes: hard.0,
                soft_bytes: soft.0,
                patience: Duration::from_secs(seconds),
            };
        }
        Ok(limits)
    }

    fn render(&self) -> String {
        let show = |(name, kind)| {
            let OutputLimit { hard_bytes, soft_bytes, patience } = self.of(kind);
            format!("{name} {hard_bytes} {soft_bytes} {}", patience.as_secs())
        };
        CLASSES.map(show).join(" ")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Percentiles(pub Vec<f64>);

impl Value for Percentiles {
    const IS_LIST: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let parse = |word: &str| match word.parse() {
            Ok(percent @ 0.0..=100.0) => Ok(percent),
            Ok(_) => {
                Err("latency-tracking-info-percentiles parameters should sit between [0.0,100.0]")
            }
            Err(_) => Err("Invalid latency-tracking-info-percentiles parameters"),
        };
        Ok(Self(text.split_whitespace().map(parse).collect::<Result<_, _>>()?))
    }

    fn render(&self) -> String {
        self.0.iter().map(f64::to_string).collect::<Vec<_>>().join(" ")
    }
}

//! The settings that bound memory.

use std::time::Duration;

use keelkv_engine::eviction::{MemorySettings, Order, Policy, Victims};

use super::value::choices;
use super::{Bytes, Config, Value};

choices!(EvictionPolicy {
    VolatileLru = "volatile-lru",
    VolatileLfu = "volatile-lfu",
    VolatileRandom = "volatile-random",
    VolatileTtl = "volatile-ttl",
    VolatileLrm = "volatile-lrm",
    AllLru = "allkeys-lru",
    AllLfu = "allkeys-lfu",
    AllRandom = "allkeys-random",
    AllLrm = "allkeys-lrm",
    NoEviction = "noeviction",
});

// For a setting of Redis that cannot be turned off here.
choices!(Always { Yes = "yes" });

/// A size, or a share of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    Bytes(Bytes),
    Percent(usize),
}

impl Share {
    pub fn of(self, whole: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.0,
            Self::Percent(percent) => (whole as u128 * percent as u128 / 100) as usize,
        }
    }
}

impl Value for Share {
    fn parse(text: &str) -> Result<Self, String> {
        match (text.strip_suffix('%').map(usize::parse), Bytes::parse(text)) {
            (Some(Ok(percent @ ..=100)), _) => Ok(Self::Percent(percent)),
            (Some(Ok(_)), _) => Err("percentage argument must be less or equal to 100".into()),
            (_, Ok(bytes)) => Ok(Self::Bytes(bytes)),
            _ => Err("argument must be a memory or percent value".into()),
        }
    }

    fn render(&self) -> String {
        match self {
            Self::Bytes(bytes) => bytes.render(),
            Self::Percent(percent) => format!("{percent}%"),
        }
    }
}

/// The value of `maxmemory-clients`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientMemoryLimit {
    /// Clients' memory does not count towards `maxmemory`, and the engine computes its limit.
    Auto,
    /// It counts, as in Redis. A size of 0 is no limit.
    Fixed(Share),
}

impl Value for ClientMemoryLimit {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        Share::parse(text).map(Self::Fixed)
    }

    fn render(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::Fixed(share) => share.render(),
        }
    }
}

/// A size, which may be given as a share of the memory that the process can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity(pub usize);

impl Value for Capacity {
    fn parse(text: &str) -> Result<Self, String> {
        if !text.ends_with('%') {
            return Bytes::parse(text).map(|bytes| Self(bytes.0));
        }
        let share = Share::parse(text)?;
        let whole = super::cgroup::available_memory().ok_or("this system's memory is unknown")?;
        Ok(Self(share.of(whole)))
    }

    fn render(&self) -> String {
        self.0.to_string()
    }
}

impl Config {
    /// `maxmemory-clients` in bytes, or 0 if it is `auto` or no limit.
    #[inline]
    pub fn get_fixed_client_limit(&self) -> usize {
        match self.maxmemory_clients {
            ClientMemoryLimit::Auto => 0,
            ClientMemoryLimit::Fixed(share) => share.of(self.maxmemory.0),
        }
    }

    pub(super) fn memory_settings(&self) -> MemorySettings {
        use EvictionPolicy::*;
        let victims = match self.maxmemory_policy {
            NoEviction => Victims::None,
            AllLru | AllLfu | AllRandom | AllLrm => Victims::All,
            _ => Victims::WithDeadline,
        };
        let order = match self.maxmemory_policy {
            VolatileLru | AllLru | NoEviction => Order::LeastRecentlyUsed,
            VolatileLfu | AllLfu => Order::LeastFrequentlyUsed,
            VolatileLrm | AllLrm => Order::LeastRecentlyModified,
            VolatileRandom | AllRandom => Order::Random,
            VolatileTtl => Order::SoonestDeadline,
        };
        let slice = match self.maxmemory_eviction_tenacity {
            tenacity @ ..=10 => Duration::from_micros(50) * tenacity,
            100 => Duration::MAX,
            tenacity => Duration::from_micros(500).mul_f64(1.15_f64.powi(tenacity as i32 - 10)),
        };
        let (log_factor, decay_minutes) = (self.lfu_log_factor, self.lfu_decay_time);
        MemorySettings {
            limit_bytes: self.maxmemory.0,
            excludes_clients: self.maxmemory_clients == ClientMemoryLimit::Auto,
            policy: Policy { victims, order, log_factor, decay_minutes },
            samples: self.maxmemory_samples,
            slice,
        }
    }
}

//! Identifiers and units.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A reading of a monotonic clock that counts suspend, or a span of it.
pub type Millis = u64;
/// Orders a shard's changes. All shards draw on one counter, which nothing lowers.
pub type Epoch = u64;
/// A member's number in the Raft group. Never reused.
pub type RaftId = u64;

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident, $bytes:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub [u8; $bytes]);

        impl $name {
            pub fn random(rng: &mut fastrand::Rng) -> Self {
                Self(std::array::from_fn(|_| rng.u8(..)))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let digits = self.0.map(|byte| [byte >> 4, byte & 15].map(|half| b"0123456789abcdef"[usize::from(half)]));
                f.write_str(str::from_utf8(digits.as_flattened()).map_err(|_| fmt::Error)?)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(&self.0[..4]))
            }
        }

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }
    };
}

random_id!(
    /// A node, wherever it runs.
    NodeId,
    20
);
random_id!(
    /// A primary and its replicas. It outlives failovers.
    ShardId,
    20
);
random_id!(
    /// A Raft group and its topology.
    ClusterId,
    16
);
random_id!(
    /// A move of slots from one shard to another.
    MoveId,
    20
);

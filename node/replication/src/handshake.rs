//! What members of a cluster add to Redis's replication handshake.

use std::fmt;

use crate::{Id, Member};

/// The REPLCONF option whose value is a [`Claim`]. Its number is the version of this handshake.
pub const CLAIM_OPTION: &str = "keelkv-member-1";
/// The REPLCONF capability of a replica that acknowledges each piece of the log at once.
pub const EAGER_CAPABILITY: &str = "keelkv-ack";
/// The answer to a member that may not discard its data, and cannot continue.
pub(crate) const NEEDS_FULL_RESYNC: &str = "NEEDFULLRESYNC";

/// Who a replica is, and which primary in which reign it means to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub member: Member,
    pub primary: Id,
    pub reign: u64,
    pub may_discard: bool,
}

impl Claim {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.split(' ');
        Some(Self {
            member: Member {
                node: words.next()?.parse().ok()?,
                incarnation: words.next()?.parse().ok()?,
            },
            primary: words.next()?.parse().ok()?,
            reign: words.next()?.parse().ok()?,
            may_discard: words.next()?.parse().ok()?,
        })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { member: Member { node, incarnation }, primary, reign, may_discard } = self;
        write!(f, "{node} {incarnation} {primary} {reign} {may_discard}")
    }
}

//! The changes that go through Raft, and why one may be refused.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Arrival, Profile, Size, Step, Successor, Topology};
use crate::{Epoch, NodeId, RaftId, ShardId, SlotSet};

/// A process start, and a count within it.
pub(crate) type RequestNumber = (u64, u64);

/// The content of a Raft entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub by: NodeId,
    pub request: Option<RequestNumber>,
    pub command: Command,
}

/// Checked when applied, on every node alike. "The proposer" is the node that sent it to Raft.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Gives unassigned slots to the proposer's shard.
    AddSlots(SlotSet),
    DeleteSlots(SlotSet),
    /// Unassigns all slots of the proposer's shard.
    FlushSlots,
    SetConfigEpoch(u64),
    BumpConfigEpoch,
    /// Makes the proposer a replica of this primary.
    Replicate(NodeId),
    /// Removes a member, and declares its copy lost.
    Forget(NodeId),
    /// Updates the proposer's profile unconditionally. Only stored logs contain it.
    Describe(Profile),
    /// The primary's change of the in-sync set.
    SetInSync {
        shard: ShardId,
        epoch: Epoch,
        in_sync: BTreeMap<NodeId, u64>,
    },
    Promote {
        shard: ShardId,
        epoch: Epoch,
        primary: NodeId,
        in_sync: BTreeMap<NodeId, u64>,
        cause: Cause,
    },
    /// Raises the epoch, so that no proposal made for `epoch` can apply any more.
    Renew {
        shard: ShardId,
        epoch: Epoch,
    },
    /// Moves a spare replica out of a shard that is still at `epoch`.
    MoveReplica {
        replica: NodeId,
        epoch: Epoch,
        to: ShardId,
    },
    /// An empty node takes the place of a failed member that had its name.
    Replace {
        lost: NodeId,
        by: NodeId,
    },
    SetVoter {
        id: RaftId,
        votes: bool,
    },
    /// The last command of a cluster that joins another.
    Seal(Successor),
    Import(Box<Topology>),
    Move(super::moves::MoveCommand),
    /// Takes in an empty node that came by the seeds, in the place of the member with its name.
    Admit {
        arrival: Box<Arrival>,
        lost: Option<NodeId>,
    },
    /// Starts a change of size, which may retire nodes.
    Resize(Size),
    /// The leader's next step towards the size, as of this revision of the layout.
    Arrange {
        revision: u64,
        step: Step,
    },
    /// Updates the proposer's profile, if that still names the incarnation `previous`.
    Register {
        previous: u64,
        profile: Profile,
    },
}

/// Why a node became its shard's primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Founded,
    Handover,
    /// The primary went silent.
    Failure,
    /// The primary restarted, fell sick or was forgotten.
    Vacancy,
    /// CLUSTER FAILOVER FORCE or TAKEOVER, on a copy that was in sync.
    Requested,
    /// The same on a copy that was not.
    Forced,
    /// No complete copy was left.
    BestRemaining,
    Asynchronous,
    /// No copy had proof that it is complete, but every in-sync member returned, one of them with
    /// files that showed no loss.
    HighestPosition,
}

impl Cause {
    /// Whether acknowledged writes may have been lost.
    pub fn waives_guarantees(self) -> bool {
        matches!(self, Self::Forced | Self::BestRemaining | Self::Asynchronous)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Founded => "it founded the shard",
            Self::Handover => "the primary handed over",
            Self::Failure => "the primary went silent",
            Self::Vacancy => "the primary restarted, gave up or was forgotten",
            Self::Requested => "a failover was requested",
            Self::Forced => "a failover was forced to a copy that was not in sync",
            Self::BestRemaining => "no complete copy was left, and it had the highest position",
            Self::Asynchronous => "the primary was lost under replication-mode async",
            Self::HighestPosition => "all in-sync nodes restarted, and it had the highest position",
        })
    }
}

/// Displays as the error reply, prefix included.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("ERR Slot {0} is already busy")]
    SlotBusy(u16),
    #[error("ERR Slot {0} is already unassigned")]
    SlotUnassigned(u16),
    #[error("ERR Only a master can be given slots")]
    SlotsForReplica,
    #[error("ERR Unknown node {0}")]
    UnknownNode(NodeId),
    #[error("ERR Can't replicate myself")]
    ReplicateSelf,
    #[error("ERR I can only replicate a master, not a replica.")]
    ReplicateReplica,
    #[error("ERR To set a master the node must be empty and without assigned slots.")]
    NotEmpty,
    #[error("ERR I tried hard but I can't forget myself...")]
    ForgetSelf,
    #[error(
        "ERR The user can assign a config epoch only when the node does not know any other node."
    )]
    NotAlone,
    #[error("ERR Node config epoch is already non-zero")]
    ConfigEpochSet,
    #[error("ERR You should send CLUSTER FAILOVER to a replica")]
    NotReplica,
    #[error("ERR Master is down or failed, please use CLUSTER FAILOVER FORCE")]
    PrimaryDown,
    #[error("ERR This node was removed from its cluster. Use CLUSTER RESET or CLUSTER MEET")]
    NotMember,
    #[error("ERR Please use SETSLOT only with masters.")]
    SetSlotOnReplica,
    #[error("ERR I'm already the owner of hash slot {0}")]
    AlreadyOwner(u16),
    #[error("ERR I'm not the owner of hash slot {0}")]
    NotOwner(u16),
    #[error("ERR I don't know about node {0}")]
    UnknownPeer(NodeId),
    #[error("ERR Target node is not a master")]
    TargetIsReplica,
    #[error(
        "ERR Can't assign hashslot {0} to a different node while I still hold keys for this hash slot."
    )]
    KeysRemain(u16),
    #[error("ERR The owner of slot {0} did not give it up in time")]
    OwnerSilent(u16),
    #[error("ERR Slot {0} is part of a move that is under way")]
    SlotMoving(u16),
    #[error("ERR Slot {0} is marked as migrating or importing. Finish that move first")]
    SlotOpen(u16),
    #[error(
        "ERR A shard that may have keys of slot {0} is down. Bring it back, or forget its nodes"
    )]
    OtherSideDown(u16),
    #[error("ERR slot has no owner: {0}")]
    SlotUnowned(u16),
    #[error("ERR slots belong to different source nodes")]
    SeveralSources,
    #[error("ERR this node is already the owner of the slot range")]
    AlreadyOwnsRange,
    #[error("ERR Slots are not served by this node.")]
    SlotsNotServed,
    #[error("ERR To scale, every node needs cluster-seeds, cluster-shards and a name of its own")]
    CannotScale,
    #[error("TRYAGAIN The cluster changed meanwhile")]
    Outdated,
    #[error(
        "CLUSTERDOWN No majority of the voters answered; a requested change may still take effect. \
         If the majority is lost for good, run `keelkv cluster recover`"
    )]
    NoMajority,
}

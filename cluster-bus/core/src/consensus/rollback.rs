//! Lets a follower catch up after its Raft file was replaced by an older copy.
//!
//! raft-rs assumes that a follower keeps every entry that it has acknowledged. A leader never sends
//! those again, and a follower commits whatever index a heartbeat names.

use raft::eraftpb::{Message, MessageType};
use raft::{Raft, StateRole};

use super::store::Store;

/// Call before `raft` steps `message`.
pub(super) fn check_message(raft: &mut Raft<Store>, message: &mut Message) {
    match message.msg_type {
        MessageType::MsgHeartbeat if message.term >= raft.term => check_commit_index(raft, message),
        MessageType::MsgAppendResponse
            if message.reject && message.term == raft.term && raft.state == StateRole::Leader =>
        {
            reset_progress(raft, message);
        }
        _ => {}
    }
}

/// Only an entry of the leader's own term shows that the local log matches up to it.
fn check_commit_index(raft: &mut Raft<Store>, heartbeat: &mut Message) {
    let log = &raft.raft_log;
    if heartbeat.commit <= log.committed || log.match_term(heartbeat.commit, heartbeat.term) {
        return;
    }
    let rejection = Message {
        msg_type: MessageType::MsgAppendResponse,
        from: raft.id,
        to: heartbeat.from,
        term: heartbeat.term,
        index: heartbeat.commit,
        reject: true,
        reject_hint: log.committed,
        ..Message::default()
    };
    heartbeat.commit = log.committed;
    raft.msgs.push(rejection);
}

/// A follower has rejected an index that it had acknowledged. A late rejection has the same form,
/// and costs one repeated append.
fn reset_progress(raft: &mut Raft<Store>, rejection: &Message) {
    if let Some(progress) = raft.mut_prs().get_mut(rejection.from)
        && rejection.index <= progress.matched
    {
        progress.matched = 0;
        progress.become_probe();
        progress.next_idx = rejection.index + 1;
    }
}

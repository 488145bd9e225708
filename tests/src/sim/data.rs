//! A data plane that is only a log. When a reply may be sent is up to the real [`Ledger`].

use std::collections::BTreeMap;
use std::net::SocketAddr;

use keelkv_control::{
    Directive, Duty, Integrity, LinkState, Millis, NodeId, Position, ReplicaLink, Report, Service,
};
use keelkv_engine::Seen;
use keelkv_replication::{Id, Ledger, Member, Verdict};

/// A link that is silent for this long has broken.
const LINK_TIMEOUT: Millis = 300;

/// Every entry has an id of its own, so two logs with one entry in common agree up to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub id: u64,
    /// Set in the record with which a reign begins; any other entry is a client's write.
    pub reign: Option<u64>,
}

pub fn position(log: &[Entry]) -> Position {
    let reign = log.iter().rev().find_map(|entry| entry.reign).unwrap_or(0);
    Position { reign, offset: log.len() as u64 }
}

fn to_member(node: NodeId, incarnation: u64) -> Member {
    Member { node: Id(node.0), incarnation }
}

/// Names one connection from a replica. A later one is greater.
type Connection = (u64, u64);

#[derive(Clone, Debug)]
pub enum Message {
    /// From a replica: opens the link, and acknowledges.
    Have {
        reign: u64,
        primary: NodeId,
        node: NodeId,
        connection: Connection,
        end: (usize, u64),
        want: Want,
    },
    Entries(Connection, usize, Vec<Entry>),
    Diverged(Connection),
    Snapshot(Connection, Vec<Entry>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Want {
    Nothing,
    Entries,
    Snapshot,
}

struct Link {
    address: SocketAddr,
    connection: Connection,
    /// `None` until the replica has shown a prefix of our log.
    acknowledged: Option<u64>,
    heard_at: Millis,
}

/// A request that has run, and whose reply waits.
pub struct Reply {
    seen: Seen,
    /// The end of the log that the client will have seen.
    pub shows: usize,
    pub reign: u64,
    pub group: usize,
    /// How much of the history had been shown to anyone when the request began.
    pub floor: usize,
}

pub struct Data {
    pub log: Vec<Entry>,
    pub ledger: Ledger,
    pub directive: Directive,
    pub sick: bool,
    /// The backlog has moved on, so the next replica to connect needs a snapshot.
    pub backlog_lost: bool,
    /// A snapshot that is being loaded, in place of the log.
    loading: Option<(Vec<Entry>, Millis)>,
    /// The log was replaced, so its files must be.
    pub replaced: bool,
    /// A file or a record could not be applied, so only a snapshot helps.
    pub is_damaged: bool,
    /// It has been a primary, or has had a link to one.
    pub may_acknowledge: bool,
    integrity: Integrity,
    term: u64,
    last_write: u64,
    waiting: Vec<Reply>,
    links: BTreeMap<NodeId, Link>,
    connection: Connection,
    state: LinkState,
    heard_at: Millis,
    pub outbox: Vec<(SocketAddr, Message)>,
}

impl Data {
    pub fn new(log: Vec<Entry>, integrity: Integrity) -> Self {
        let mut ledger = Ledger::default();
        ledger.fence(0);
        Self {
            log,
            ledger,
            directive: Directive { number: 0, duty: Duty::Fenced, service: Service::Hold },
            sick: false,
            backlog_lost: false,
            loading: None,
            replaced: false,
            is_damaged: false,
            may_acknowledge: false,
            integrity,
            term: 0,
            last_write: 0,
            waiting: Vec::new(),
            links: BTreeMap::new(),
            connection: (0, 0),
            state: LinkState::Connecting,
            heard_at: 0,
            outbox: Vec::new(),
        }
    }

    pub fn head(&self) -> u64 {
        self.log.len() as u64
    }

    pub fn report(&self) -> Report {
        let replicas = self.links.iter().map(|(&node, link)| ReplicaLink {
            node,
            incarnation: link.connection.0,
            acknowledged: link.acknowledged.unwrap_or(0),
            online: link.acknowledged.is_some(),
        });
        Report {
            directive: self.directive.number,
            position: position(&self.log),
            has_data: self.log.iter().any(|entry| entry.reign.is_none()),
            integrity: if self.is_damaged { Integrity::Damaged } else { self.integrity },
            committed: self.ledger.committed().min(self.head()),
            replicas: replicas.collect(),
            link: self.state,
            sick: self.sick || self.is_damaged,
        }
    }

    /// Takes effect before the directive that holds it does.
    pub fn fence(&mut self) {
        self.ledger.fence(self.head());
        self.directive.duty = Duty::Fenced;
        self.links.clear();
        self.reconnect();
    }

    /// Returns the reign that begins, if one does.
    pub fn obey(
        &mut self,
        next: Directive,
        incarnation: u64,
        now: Millis,
        fresh_id: u64,
    ) -> Option<u64> {
        if next.service != self.directive.service {
            self.end_term(now);
        }
        let ids = |nodes: &[(NodeId, u64)]| {
            nodes.iter().map(|&(node, incarnation)| to_member(node, incarnation)).collect()
        };
        let mut began = None;
        match (&self.directive.duty, &next.duty) {
            (Duty::Lead { reign, .. }, Duty::Lead { reign: same, awaited }) if reign == same => {
                self.ledger.set_awaited(ids(awaited));
            }
            (
                Duty::Follow { reign, address, .. },
                Duty::Follow { reign: same, address: at, .. },
            ) if (reign, address) == (same, at) => {}
            (_, duty) => {
                self.fence();
                self.end_term(now);
                self.connection.0 = incarnation;
                if let Duty::Lead { reign, awaited } = duty {
                    self.may_acknowledge = true;
                    self.replaced |= std::mem::take(&mut self.is_damaged);
                    self.log.push(Entry { id: fresh_id, reign: Some(*reign) });
                    self.ledger.lead(self.term, ids(awaited), self.head());
                    self.last_write = 0;
                    began = Some(*reign);
                }
            }
        }
        self.directive = next;
        began
    }

    /// A transaction fails part-way on a replica, which closes its link.
    pub fn fail_record(&mut self) {
        if self.state == LinkState::Streaming {
            self.is_damaged = true;
            self.reconnect();
        }
    }

    /// Drops the writes, as a replica that is reset does.
    pub fn empty(&mut self) {
        if self.report().has_data {
            self.log.drain(..self.log.len() - 1);
            self.replaced = true;
        }
    }

    fn end_term(&mut self, now: Millis) {
        self.ledger.end_term(self.term, now);
        self.term += 1;
    }

    fn reconnect(&mut self) {
        self.connection.1 += 1;
        self.state = LinkState::Connecting;
        self.loading = None;
    }

    /// Runs a read, or a write with this id, if the routes say that the slot is ours.
    pub fn run(&mut self, write: Option<u64>, group: usize, floor: usize) {
        if self.directive.service != Service::Serve {
            return;
        }
        if let Some(id) = write {
            let entry = Entry { id, reign: None };
            for link in self.links.values().filter(|link| link.acknowledged.is_some()) {
                self.outbox.push((
                    link.address,
                    Message::Entries(link.connection, self.log.len(), vec![entry]),
                ));
            }
            self.log.push(entry);
            self.last_write = self.head();
        }
        let seen = self.seen();
        let reign = position(&self.log).reign;
        self.waiting.push(Reply { seen, shows: self.log.len(), reign, group, floor });
    }

    /// What a look at the data depends on.
    pub fn seen(&self) -> Seen {
        Seen { offset: self.last_write, terms: Some((self.term, self.term)) }
    }

    /// The replies that may be sent now.
    pub fn release(&mut self, now: Millis) -> Vec<Reply> {
        let ledger = &self.ledger;
        let verdict = |reply: &Reply| ledger.horizon().verdict(reply.seen, || now);
        self.waiting.retain(|reply| verdict(reply) != Verdict::Abandon);
        self.waiting.extract_if(.., |reply| verdict(reply) == Verdict::Send).collect()
    }

    /// Notices broken links, and repeats what may have been lost.
    pub fn upkeep(&mut self, me: NodeId, now: Millis) {
        self.links.retain(|_, link| now < link.heard_at + LINK_TIMEOUT);
        if let Some((log, _)) = self.loading.take_if(|(_, until)| now >= *until) {
            (self.log, self.replaced) = (log, true);
            self.heard_at = now;
            self.reconnect();
        }
        let Duty::Follow { may_discard, .. } = self.directive.duty else { return };
        match self.state {
            LinkState::Syncing => return,
            _ if now >= self.heard_at + LINK_TIMEOUT => {
                self.heard_at = now;
                self.reconnect();
            }
            _ => {}
        }
        let full = may_discard && self.state == LinkState::NeedsFullResync;
        self.acknowledge(me, if full { Want::Snapshot } else { Want::Entries });
    }

    fn acknowledge(&mut self, node: NodeId, want: Want) {
        if let Duty::Follow { reign, primary, address, .. } = self.directive.duty {
            let last = self.log.last().map_or(0, |entry| entry.id);
            let end = if self.is_damaged { (usize::MAX, 0) } else { (self.log.len(), last) };
            let have =
                Message::Have { reign, primary, node, connection: self.connection, end, want };
            self.outbox.push((address, have));
        }
    }

    pub fn receive(&mut self, me: NodeId, from: SocketAddr, message: Message, now: Millis) {
        match message {
            Message::Have { reign, primary, node, connection, end, want } => {
                let leads =
                    matches!(self.directive.duty, Duty::Lead { reign: ours, .. } if ours == reign);
                if leads && primary == me {
                    self.serve_replica(
                        node,
                        Link { address: from, connection, acknowledged: None, heard_at: now },
                        end,
                        want,
                    );
                }
            }
            Message::Entries(connection, ..)
            | Message::Diverged(connection)
            | Message::Snapshot(connection, _)
                if connection != self.connection || self.state == LinkState::Syncing => {}
            Message::Entries(..) if self.is_damaged => {}
            Message::Entries(_, at, entries) => {
                (self.state, self.heard_at) = (LinkState::Streaming, now);
                self.may_acknowledge = true;
                let new = self.log.len().checked_sub(at).and_then(|known| entries.get(known..));
                if let Some(new) = new.filter(|new| !new.is_empty()) {
                    self.log.extend(new);
                    self.acknowledge(me, Want::Nothing);
                }
            }
            Message::Diverged(_) => (self.state, self.heard_at) = (LinkState::NeedsFullResync, now),
            Message::Snapshot(_, log) => {
                if matches!(self.directive.duty, Duty::Follow { may_discard: true, .. }) {
                    self.ledger.forget();
                    self.log.clear();
                    (self.state, self.replaced, self.is_damaged) =
                        (LinkState::Syncing, true, false);
                    self.loading = Some((log, now + now % 400));
                }
            }
        }
    }

    fn serve_replica(
        &mut self,
        node: NodeId,
        mut link: Link,
        (length, last): (usize, u64),
        want: Want,
    ) {
        let known = self.links.get(&node);
        if known.is_some_and(|known| known.connection > link.connection) {
            return;
        }
        let known = known.filter(|known| known.connection == link.connection);
        let refused = known.map_or_else(
            || std::mem::take(&mut self.backlog_lost),
            |known| known.acknowledged.is_none(),
        );
        // An empty log has a random id, so it is a prefix of no other.
        let is_prefix = self.log.get(length.wrapping_sub(1)).is_some_and(|entry| entry.id == last);
        let answer = if is_prefix && !refused {
            // One connection keeps its order.
            let acknowledged =
                known.and_then(|known| known.acknowledged).unwrap_or(0).max(length as u64);
            link.acknowledged = Some(acknowledged);
            self.ledger.acknowledge(to_member(node, link.connection.0), acknowledged);
            (want != Want::Nothing)
                .then(|| Message::Entries(link.connection, length, self.log[length..].to_vec()))
        } else if want == Want::Snapshot {
            Some(Message::Snapshot(link.connection, self.log.clone()))
        } else {
            Some(Message::Diverged(link.connection))
        };
        self.outbox.extend(answer.map(|answer| (link.address, answer)));
        self.links.insert(node, link);
    }
}

//! One slot with one key, which keeps moving between the shards in both ways while clients use it.
//!
//! What each primary serves and does comes from the real topology. The key's changes are entries in
//! the shards' logs, so they commit, fail over and get lost as any other write does.

use std::collections::{BTreeMap, BTreeSet};

use keelkv_control::{
    Chore, Command, Millis, MoveCommand, MoveId, NodeId, Phase, Refusal, Request, RequestId, Round,
    Service, SlotSet, Stance, Topology,
};
use keelkv_engine::Seen;
use keelkv_replication::Verdict;

use super::world::World;

const TIMEOUT: Millis = 400;
/// Ids from here on are this model's. They rise with the time at which a write ran.
const FIRST_ID: u64 = 1 << 40;

/// The id of the client's write that the key holds.
type Value = Option<u64>;

#[derive(Default)]
pub struct Traveller {
    pub slot: u16,
    pub has_clients: bool,
    pub has_operator: bool,
    pub replies: u64,
    /// The rounds in which a source asked for the change of owner.
    pub finishes: BTreeSet<Round>,
    /// When each node was last asked to be a move's target.
    pub named_at: BTreeMap<NodeId, Millis>,
    /// What each entry leaves in the key.
    effects: BTreeMap<u64, Value>,
    /// The latest write that a client has seen, and the latest deletion that has run.
    shown: u64,
    deleted: u64,
    stations: BTreeMap<(usize, u64), Station>,
}

/// What one process keeps in memory.
#[derive(Default)]
struct Station {
    /// The topology whose routes are in force, and the directive that came with it.
    routed: Option<(Topology, u64)>,
    inbox: Vec<(Millis, Step)>,
    uncommitted: Vec<(Seen, Step)>,
    transit: Option<Transit>,
    /// Our requests that put the slot at stake. It waits until they are decided.
    undecided: Vec<(RequestId, MoveCommand)>,
    quiet_until: Millis,
}

#[derive(Clone, Copy, PartialEq)]
struct Transit {
    round: Round,
    until: Millis,
}

enum Step {
    Send(NodeId, Box<Step>),
    /// Sets the key under a round, commits that, and takes the next step.
    Store(Round, Value, Box<Step>),
    /// Takes the next step if a round is in force.
    Greet(Round, Box<Step>),
    Delivered(Transit),
    Propose(MoveCommand),
    /// A client follows ASK.
    Asking {
        floor: u64,
        until: Millis,
    },
    Reply {
        floor: u64,
        saw: Value,
        may_be_missing: bool,
        wrote: u64,
    },
}

impl Traveller {
    pub fn in_slot(slot: u16) -> Self {
        Self { slot, ..Self::default() }
    }

    /// Drops the state of the machine `removed`, whose index passes to the machine `moved`.
    pub fn move_stations(&mut self, moved: usize, removed: usize) {
        self.stations.retain(|&(at, _), _| at != removed);
        let stations = Vec::from_iter(self.stations.extract_if(.., |&(at, _), _| at == moved));
        self.stations.extend(stations.into_iter().map(|((_, start), s)| ((removed, start), s)));
    }
}

impl World {
    /// Lets one machine do its part.
    pub fn travel(&mut self, at: usize) {
        let machine = &self.machines[at];
        let Some(process) = machine.process.as_ref().filter(|_| self.traveller.has_clients) else {
            return;
        };
        let (directive, name) = (&process.data.directive, (at, machine.starts));
        if directive.number != process.control.directive().number {
            return;
        }
        let mut station = self.traveller.stations.remove(&name).unwrap_or_default();
        let mut repeats = Vec::new();
        for (id, command) in
            station.undecided.extract_if(.., |(id, _)| self.answers.contains_key(id))
        {
            station.routed = None;
            repeats.extend((self.answers[&id] == Err(Refusal::NoMajority)).then_some(command));
        }
        let current = station
            .routed
            .take()
            .filter(|(_, number)| *number == directive.number && self.rng.bool());
        let routed =
            current.unwrap_or_else(|| (process.control.topology().clone(), directive.number));
        let (me, serves) = (process.control.me(), directive.service == Service::Serve);

        let verdict =
            |seen| process.data.ledger.horizon().verdict(seen, || machine.clock(self.now));
        station.uncommitted.retain(|(seen, _)| verdict(*seen) != Verdict::Abandon);
        let committed =
            station.uncommitted.extract_if(.., |(seen, _)| verdict(*seen) == Verdict::Send);
        let mut steps: Vec<_> = committed.map(|(_, step)| step).collect();
        steps.extend(
            station.inbox.extract_if(.., |(due, _)| *due <= self.now).map(|(_, step)| step),
        );

        let slot = self.traveller.slot;
        let own = routed.0.shard_of(me).filter(|_| serves);
        let stances = own.map(|(id, _)| routed.0.stances(id)).unwrap_or_default();
        let stances =
            stances.into_iter().filter(|(slots, _)| slots.contains(slot)).map(|(_, stance)| stance);
        let (custody, stances): (Vec<_>, Vec<_>) =
            stances.partition(|stance| matches!(stance, Stance::Custody(_)));
        let owns = own.is_some_and(|(_, shard)| shard.slots.contains(slot));
        let (custody, stance) = (custody.last().copied(), stances.last().copied());
        let doubted = routed.0.moves.migrating.get(&slot).filter(|out| out.in_doubt);
        assert!(
            stance != Some(Stance::Importing)
                || doubted.is_none_or(|out| own.is_none_or(|(id, _)| id != out.target)),
            "a late deletion of stray copies could take a client's write"
        );
        let mut turn =
            Turn { world: self, slot, at, me, station, topology: &routed.0, owns, custody, stance };
        repeats.into_iter().for_each(|command| turn.propose(command, true));
        steps.into_iter().for_each(|step| turn.take(step));
        if serves {
            turn.serve(turn.world.traveller.shown, false);
            turn.work();
        }
        let station = turn.station;
        self.traveller.stations.insert(name, Station { routed: Some(routed), ..station });
    }

    /// Waits until no move is open, and the key has been used once more.
    pub fn settle_moves(&mut self) {
        if !std::mem::take(&mut self.traveller.has_operator) {
            return;
        }
        self.run_until("every move has ended", 30_000, |world| {
            let is_quiet = |topology: &Topology| {
                topology.moves.open().count() + topology.moves.importing.len() == 0
            };
            world.controls().all(|(_, control)| is_quiet(control.topology()))
        });
        let replies = self.traveller.replies;
        self.run_until("the slot is served", 30_000, |world| world.traveller.replies > replies + 2);
    }
}

struct Turn<'a> {
    world: &'a mut World,
    slot: u16,
    at: usize,
    me: NodeId,
    station: Station,
    topology: &'a Topology,
    owns: bool,
    custody: Option<Stance>,
    stance: Option<Stance>,
}

impl Turn<'_> {
    fn value(&self) -> Value {
        let mut ids =
            self.world.machines[self.at].log().iter().rev().filter(|entry| entry.id >= FIRST_ID);
        ids.next().and_then(|entry| self.world.traveller.effects[&entry.id])
    }

    fn next_id(&self) -> u64 {
        FIRST_ID + self.world.traveller.effects.len() as u64
    }

    fn write(&mut self, value: Value) {
        let (id, world) = (self.next_id(), &mut *self.world);
        world.traveller.effects.insert(id, value);
        let (stance, custody) = (self.stance, self.custody);
        world.note(
            self.at,
            format_args!("the key becomes {value:?}, under {stance:?} and {custody:?}"),
        );
        let process = world.machines[self.at].process.as_mut().expect("it is running");
        let (group, _) = world.plan.group_of(&process.control).expect("it serves slots");
        process.data.run(Some(id), group, world.checker.books[group].shown.len());
    }

    fn once_committed(&mut self, step: Step) {
        let process = self.world.machines[self.at].process.as_ref().expect("it is running");
        self.station.uncommitted.push((process.data.seen(), step));
    }

    fn take(&mut self, step: Step) {
        let is_migrating = |wanted| matches!(self.stance, Some(Stance::Migrating { round, .. }) if round == wanted);
        let world = &mut *self.world;
        match step {
            Step::Send(to, step) => {
                let Some(to) =
                    world.machines.iter().position(|machine| machine.files.node == Some(to))
                else {
                    return;
                };
                let longest = if world.rng.u8(..8) == 0 { 3_000 } else { 20 };
                let due = world.now + world.rng.u64(..longest);
                if let Some(station) =
                    world.traveller.stations.get_mut(&(to, world.machines[to].starts))
                {
                    station.inbox.push((due, *step));
                }
            }
            Step::Store(round, value, next) if self.custody == Some(Stance::Custody(round)) => {
                self.write(value);
                self.once_committed(*next);
            }
            Step::Greet(round, next) if self.custody == Some(Stance::Custody(round)) => {
                self.once_committed(*next);
            }
            Step::Delivered(transit)
                if self.station.transit == Some(transit) && is_migrating(transit.round) =>
            {
                if self.world.now < transit.until {
                    self.write(None);
                    self.station.transit = None;
                }
            }
            Step::Propose(command) => {
                let holds = self.topology.slot_at_stake(self.me, &command).is_some();
                self.propose(command, holds);
            }
            Step::Asking { floor, until } if world.now < until => self.serve(floor, true),
            Step::Reply { floor, saw, may_be_missing, wrote } => {
                let is_fresh = saw.map_or(may_be_missing, |id| id >= floor);
                assert!(
                    is_fresh || world.checker.waivers > 0 && world.plan.shard_ids.is_none(),
                    "a move lost write {floor}: a client saw {saw:?}"
                );
                world.traveller.shown = world.traveller.shown.max(wrote).max(saw.unwrap_or(0));
                world.traveller.replies += 1;
            }
            Step::Store(..) | Step::Greet(..) | Step::Delivered(_) | Step::Asking { .. } => {}
        }
    }

    fn propose(&mut self, command: MoveCommand, holds: bool) {
        let world = &mut *self.world;
        if let MoveCommand::Finish { round, .. } | MoveCommand::HandOver { round, .. } = command {
            world.traveller.finishes.insert(round);
        }
        if let MoveCommand::Begin { to, .. } | MoveCommand::MarkMigrating { to, .. } = command {
            world.traveller.named_at.insert(to, world.now);
        }
        world.note(self.at, format_args!("proposes {command:?}"));
        let id = world.request(self.at, Request::Change(Command::Move(command.clone())));
        self.station.undecided.extend(holds.then_some((id, command)));
    }

    /// Runs a client's read, write or deletion. `floor` had been seen before it began.
    fn serve(&mut self, floor: u64, asking: bool) {
        let saw = self.value();
        match self.stance {
            _ if self.station.transit.is_some() || !self.station.undecided.is_empty() => return,
            Some(Stance::Migrating { to, .. }) if saw.is_none() => {
                let ask = Box::new(Step::Asking { floor, until: self.world.now + TIMEOUT });
                let target = self.topology.shards[&to].primary;
                return target
                    .into_iter()
                    .zip([ask])
                    .for_each(|(to, ask)| self.once_committed(Step::Send(to, ask)));
            }
            Some(Stance::Migrating { .. }) => {}
            Some(Stance::Importing) if asking => {}
            None if self.owns => {}
            _ => return,
        }
        let (may_be_missing, id) = (self.world.traveller.deleted >= floor, self.next_id());
        let wrote = match self.world.rng.u8(..16) {
            0 => {
                self.world.traveller.deleted = id;
                self.write(None);
                id
            }
            1..6 => {
                self.write(Some(id));
                id
            }
            _ => 0,
        };
        self.once_committed(Step::Reply { floor, saw, may_be_missing, wrote });
    }

    /// Does the primary's chores, again after a while if they are still asked for.
    fn work(&mut self) {
        let (now, value, me) = (self.world.now, self.value(), self.me);
        let round = self.topology.moves.migrating.get(&self.slot).map(|out| out.round);
        self.station.transit.take_if(|transit| Some(transit.round) != round);
        if now < self.station.quiet_until {
            return;
        }
        self.station.quiet_until = now + self.world.rng.u64(50..TIMEOUT);
        let store = |to, round, value, then| {
            Step::Send(
                to,
                Box::new(Step::Store(round, value, Box::new(Step::Send(me, Box::new(then))))),
            )
        };
        let finish = |round| Step::Propose(MoveCommand::Finish { round, at: 0, held_ms: 0 });
        let cancel = |id| Step::Propose(MoveCommand::Cancel { id, cause: None, at: 0 });
        for chore in self.topology.chores(me) {
            let step = match chore {
                Chore::Export { id, .. } if self.world.rng.u8(..8) == 0 => cancel(id),
                Chore::Export { id, round, to, slots, .. } => {
                    match self.topology.moves.get(id).map(|entry| &entry.phase) {
                        Some(Phase::Holding) if !slots.contains(self.slot) => finish(round),
                        Some(Phase::Holding) => store(to, round, value, finish(round)),
                        // The last copy follows this one on the same link, so only one is modelled.
                        _ => Step::Propose(MoveCommand::Hold { round }),
                    }
                }
                Chore::Release { round, .. } if value.is_none() => finish(round),
                Chore::Release { id, .. } => cancel(id),
                Chore::Sweep { round, slots }
                    if !slots.is_empty() && !slots.contains(self.slot) =>
                {
                    Step::Propose(MoveCommand::Swept { round })
                }
                Chore::Sweep { round, .. } => {
                    Step::Store(round, None, Box::new(Step::Propose(MoveCommand::Swept { round })))
                }
                Chore::Settle { slot, round, to, .. } => {
                    let settle = Step::Propose(MoveCommand::Settle { slot, round });
                    if value.is_some() { store(to, round, None, settle) } else { settle }
                }
                Chore::Gather { slot, round, to, .. } => {
                    // Even without a key the link opens, which the other side allows in this round only.
                    let settle = Step::Propose(MoveCommand::Settle { slot, round });
                    let settle = Box::new(Step::Send(me, Box::new(settle)));
                    let step = match value {
                        Some(_) => Step::Store(round, value, settle),
                        None => Step::Greet(round, settle),
                    };
                    Step::Send(to, Box::new(step))
                }
            };
            self.once_committed(step);
        }
        match (self.stance, self.station.transit) {
            (Some(Stance::Migrating { .. } | Stance::Importing), _)
                if self.world.rng.u8(..4) == 0 =>
            {
                self.take(Step::Propose(MoveCommand::Unmark {
                    slot: self.slot,
                    has_keys: value.is_some(),
                }));
            }
            (_, Some(Transit { round, until })) if now >= until => {
                self.take(Step::Propose(MoveCommand::Doubt { slot: self.slot, round }));
            }
            (Some(Stance::Migrating { to, round }), None) => {
                let Some(to) = self.topology.shards[&to].primary else { return };
                if value.is_none() && self.world.rng.bool() {
                    return self.once_committed(Step::Propose(MoveCommand::HandOver {
                        slot: self.slot,
                        round,
                    }));
                }
                if value.is_none() || self.world.rng.u8(..4) == 0 {
                    return self.begin(to, false);
                }
                let transit = Transit { round, until: now + TIMEOUT };
                self.station.transit = Some(transit);
                self.once_committed(store(to, round, value, Step::Delivered(transit)));
            }
            (None, None) => self.operate(),
            _ => {}
        }
    }

    /// Takes the operator's next step.
    fn operate(&mut self) {
        let topology = self.topology;
        let importer = topology
            .moves
            .importing
            .keys()
            .next()
            .and_then(|(_, shard)| topology.shards[shard].primary);
        let owner = topology.owner_of(self.slot).and_then(|(_, shard)| shard.primary);
        let has_slots =
            topology.shard_of(self.me).is_some_and(|(_, shard)| !shard.slots.is_empty());
        let is_chosen =
            self.world.traveller.has_operator && has_slots && topology.moves.importing.is_empty();
        match (importer, owner) {
            (Some(to), _) if self.owns => self.take(Step::Propose(MoveCommand::MarkMigrating {
                slot: self.slot,
                to,
                pass: [0; 20],
            })),
            (_, Some(_)) if self.owns || !is_chosen => {}
            (_, Some(_)) if self.world.rng.bool() => self.begin(self.me, true),
            (_, Some(from)) => {
                self.take(Step::Propose(MoveCommand::MarkImporting { slot: self.slot, from }))
            }
            _ => {}
        }
    }

    fn begin(&mut self, to: NodeId, is_atomic: bool) {
        let (id, slots) =
            (MoveId::random(&mut self.world.rng), SlotSet::from(self.slot..=self.slot));
        self.take(Step::Propose(MoveCommand::Begin {
            id,
            slots,
            to,
            pass: is_atomic.then_some([0; 20]),
            at: 0,
        }));
    }
}

//! The event loop: time jumps from one event to the next.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

use keelkv_control::{
    Answer, Control, Duty, Envelope, Input, Millis, Output, Position, Refusal, Request, RequestId,
    SLOT_COUNT, Shard, ShardId, SlotSet, WriteId,
};

use super::checker::{Book, Checker};
use super::data::{Message, position};
use super::machine::Machine;
use super::network::{Lane, Network};

/// Machine `i` belongs to group `i % shards`, and the first of each group founds its shard.
#[derive(Clone)]
pub struct Plan {
    pub shards: usize,
    pub machines: usize,
    /// The mean time between a client's requests to one machine.
    pub client_pause: Millis,
    /// Where nodes choose their shards themselves, the groups are those that have had slots.
    pub shard_ids: Option<Vec<ShardId>>,
}

impl Plan {
    pub fn new(shards: usize, replicas: usize) -> Self {
        Self { shards, machines: shards * (1 + replicas), client_pause: 30, shard_ids: None }
    }

    pub fn slots(&self, group: usize) -> SlotSet {
        let start = |group: usize| (group * usize::from(SLOT_COUNT) / self.shards) as u16;
        (start(group)..=start(group + 1) - 1).into()
    }

    /// The group whose slots `control`'s shard has.
    pub fn group_of<'a>(&self, control: &'a Control) -> Option<(usize, &'a Shard)> {
        let (id, shard) = control.topology().shard_of(control.me())?;
        if let Some(ids) = &self.shard_ids {
            return Some((ids.iter().position(|&known| known == id)?, shard));
        }
        let last = usize::from(*shard.slots.ranges().last()?.end());
        Some((last * self.shards / usize::from(SLOT_COUNT), shard))
    }
}

/// Something that happens to one process.
enum Event {
    Tick(Millis),
    Bus(IpAddr, Envelope),
    Request(RequestId, Request),
    Synced(WriteId),
    Obey,
    Data(SocketAddr, Message),
    Upkeep,
    Client,
    WriteAof,
    Operator,
}

pub struct World {
    pub now: Millis,
    pub rng: fastrand::Rng,
    pub plan: Plan,
    pub machines: Vec<Machine>,
    pub addresses: BTreeMap<IpAddr, usize>,
    pub network: Network,
    pub checker: Checker,
    pub directory: super::seeding::Directory,
    pub traveller: super::moves::Traveller,
    /// The longest that a sync, and a change of duty, usually take.
    pub disk_time: Millis,
    pub duty_time: Millis,
    pub operator_is_away: bool,
    /// Messages and bytes that each machine has sent on the bus.
    pub sent: Vec<(u64, u64)>,
    pub answers: BTreeMap<RequestId, Result<Answer, Refusal>>,
    /// Requests after which the machine's process exits.
    stops: Vec<RequestId>,
    events: BTreeMap<(Millis, u64), (usize, u64, Event)>,
    last_id: u64,
    trace: DefaultHasher,
    verbose: bool,
}

impl World {
    pub fn new(seed: u64, plan: Plan) -> Self {
        let machines: Vec<_> = (0..plan.machines).map(Machine::new).collect();
        let books = (0..plan.shards).map(|_| Book::default()).collect();
        let mut world = Self {
            now: 0,
            rng: fastrand::Rng::with_seed(seed),
            plan: plan.clone(),
            directory: Default::default(),
            addresses: machines.iter().enumerate().map(|(at, machine)| (machine.ip, at)).collect(),
            machines,
            network: Network::default(),
            checker: Checker { books, ..Checker::default() },
            traveller: super::moves::Traveller::in_slot(100),
            disk_time: 3,
            duty_time: 2,
            operator_is_away: false,
            sent: vec![(0, 0); plan.machines],
            answers: BTreeMap::new(),
            stops: Vec::new(),
            events: BTreeMap::new(),
            last_id: 0,
            trace: DefaultHasher::new(),
            verbose: std::env::var_os("SEED").is_some(),
        };
        (0..plan.machines).for_each(|at| world.start(at));
        world
    }

    pub fn note(&self, at: usize, what: std::fmt::Arguments<'_>) {
        if self.verbose {
            let machine = &self.machines[at];
            let Position { reign, offset } = position(machine.log());
            println!(
                "{:>6} machine {at} {:?} at {reign}:{offset}: {what}",
                self.now, machine.files.node
            );
        }
    }

    pub fn fingerprint(&self) -> u64 {
        self.trace.finish()
    }

    fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn schedule(&mut self, delay: Millis, at: usize, event: Event) {
        let key = (self.now + delay, self.fresh_id());
        self.events.insert(key, (at, self.machines[at].starts, event));
    }

    /// Does nothing if the process is running.
    pub fn start(&mut self, at: usize) {
        if self.machines[at].process.is_none() {
            let loading_time = self.rng.u64(..=10 * self.duty_time);
            self.machines[at].start(self.now, loading_time, &mut self.rng);
            self.note(at, format_args!("starts"));
            self.schedule(0, at, Event::Tick(self.now));
            for event in [Event::Upkeep, Event::Client, Event::Operator] {
                let delay = loading_time + self.rng.u64(..50);
                self.schedule(delay, at, event);
            }
        }
    }

    /// Gives `machine` an unused address, and returns its index.
    pub fn add_machine(&mut self, mut machine: Machine) -> usize {
        machine.ip = super::machine::ip((1 << 16) + self.fresh_id() as usize);
        self.addresses.insert(machine.ip, self.machines.len());
        self.sent.push((0, 0));
        self.machines.push(machine);
        self.machines.len() - 1
    }

    /// Removes the machine that was added last, or moves it to the index `replaces`.
    pub fn remove_last_machine(&mut self, replaces: Option<usize>) {
        let last = self.machines.len() - 1;
        let removed = replaces.unwrap_or(last);
        self.machines.swap_remove(removed);
        self.sent.pop();
        self.traveller.move_stations(last, removed);
        self.events.retain(|_, (at, ..)| *at != removed);
        self.events.values_mut().filter(|(at, ..)| *at == last).for_each(|(at, ..)| *at = removed);
        self.addresses = self.machines.iter().enumerate().map(|(at, m)| (m.ip, at)).collect();
    }

    /// The answer will be in `answers`.
    pub fn request(&mut self, at: usize, request: Request) -> RequestId {
        let id = self.fresh_id();
        if matches!(request, Request::Stop) {
            self.stops.push(id);
        }
        self.schedule(0, at, Event::Request(id, request));
        id
    }

    pub fn run_for(&mut self, duration: Millis) {
        let end = self.now + duration;
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, _), (at, start, event)) = next.remove_entry();
            self.now = time;
            self.happen(at, start, event);
        }
        self.now = end;
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(
        &mut self,
        what: &str,
        limit: Millis,
        holds: impl Fn(&Self) -> bool,
    ) -> Millis {
        let start = self.now;
        while !holds(self) {
            assert!(self.now < start + limit, "not within {limit} ms: {what}\n{}", self.describe());
            self.run_for(5 + self.machines.len() as u64 / 10);
        }
        self.now - start
    }

    fn happen(&mut self, at: usize, start: u64, event: Event) {
        let machine = &mut self.machines[at];
        let clock = machine.clock(self.now);
        let Some(process) = machine.process.as_mut().filter(|_| machine.starts == start) else {
            return;
        };
        let on_workers =
            matches!(event, Event::Obey | Event::Data(..) | Event::Upkeep | Event::Client);
        let workers_free_at = machine.busy_until.max(process.loaded_at);
        let free_at = machine.paused_until.max(if on_workers { workers_free_at } else { 0 });
        if free_at > self.now {
            // Threads wake in any order.
            let delay = free_at - self.now + self.rng.u64(..3);
            return self.schedule(delay, at, event);
        }
        let me = process.control.me();
        match event {
            Event::Tick(due) if due != process.next_tick => return,
            Event::Tick(_) => {
                process.next_tick = Millis::MAX;
                let report = (self.now >= process.loaded_at).then(|| process.data.report());
                self.step(at, Input::Tick(report));
            }
            Event::Bus(remote, envelope) => {
                let local = machine.ip;
                self.step(at, Input::Message { envelope, remote, local });
            }
            Event::Request(id, request) => self.step(at, Input::Request(id, request)),
            Event::Synced(write) => {
                machine.sync(write);
                self.step(at, Input::Synced(write));
            }
            Event::Obey => self.obey(at),
            Event::Data(from, message) => {
                process.data.receive(me, from, message, clock);
                // A replica acknowledges only what its AOF has.
                if !process.data.ledger.is_leading() {
                    machine.write_aof(false);
                }
            }
            Event::Upkeep => {
                process.data.upkeep(me, clock);
                machine.write_aof(self.rng.u8(..20) == 0);
                self.schedule(50, at, Event::Upkeep);
            }
            Event::Client => {
                if let Some((group, _)) = self.plan.group_of(&process.control) {
                    self.last_id += 1;
                    let write =
                        (self.rng.u8(..4) != 0 && !machine.reads_only).then_some(self.last_id);
                    process.data.run(write, group, self.checker.books[group].shown.len());
                    let delay = self.rng.u64(..=self.disk_time);
                    self.schedule(delay, at, Event::WriteAof);
                }
                self.travel(at);
                let pause = self.rng.u64(1..2 * self.plan.client_pause);
                self.schedule(pause, at, Event::Client);
            }
            Event::WriteAof => machine.write_aof(false),
            Event::Operator => {
                match machine.settings.has_seeds {
                    true => self.look_up_seeds(at),
                    false => self.operate(at),
                }
                let pause = self.rng.u64(100..400);
                self.schedule(pause, at, Event::Operator);
            }
        }
        self.settle_data(at);
    }

    fn obey(&mut self, at: usize) {
        let id = self.fresh_id();
        let machine = &mut self.machines[at];
        let clock = machine.clock(self.now);
        let Some(process) = &mut machine.process else { return };
        let began = process.data.obey(
            process.control.directive().clone(),
            process.control.incarnation(),
            clock,
            id,
        );
        let group = self.plan.group_of(&process.control).map(|(group, _)| group);
        if began.is_some() && group.is_none() {
            process.data.empty();
        }
        machine.write_aof(false);
        if let Some((reign, group)) = began.zip(group) {
            self.checker.reign_began(group, reign, self.machines[at].log(), &self.machines);
        }
    }

    /// Sends what the data plane has to send, and checks what that shows.
    fn settle_data(&mut self, at: usize) {
        let machine = &mut self.machines[at];
        let (clock, from) = (machine.clock(self.now), SocketAddr::new(machine.ip, 0));
        let Some(process) = &mut machine.process else { return };
        let group = self.plan.group_of(&process.control).map(|(group, _)| group);
        let (replies, outbox) =
            (process.data.release(clock), std::mem::take(&mut process.data.outbox));
        for reply in &replies {
            self.checker.reply(reply, &process.data.log);
        }
        if let Some(group) = group {
            let affected = if replies.is_empty() || self.machines.len() > 50 {
                at..at + 1
            } else {
                0..self.machines.len()
            };
            self.machines[affected]
                .iter()
                .for_each(|machine| self.checker.check_electable(group, machine));
        }
        for (to, message) in outbox {
            self.transmit(at, to, Lane::Data, || Event::Data(from, message.clone()));
        }
    }

    fn transmit(&mut self, from: usize, to: SocketAddr, lane: Lane, event: impl Fn() -> Event) {
        let Some(&to) = self.addresses.get(&to.ip()) else { return };
        for delay in self.network.delays((from, to, lane), &mut self.rng) {
            self.schedule(delay, to, event());
        }
    }

    pub fn step(&mut self, at: usize, input: Input) {
        let machine = &mut self.machines[at];
        let (clock, ip) = (machine.clock(self.now), machine.ip);
        let Some(process) = &mut machine.process else { return };
        let mut outputs = Vec::new();
        process.control.step(clock, input, &mut outputs);
        process.data.ledger.set_lease(process.control.lease_until());
        machine.files.node = Some(process.control.me());
        if process.control.has_conflict() {
            self.note(at, format_args!("exits, because another process has its node id"));
            return self.kill(at);
        } else if process.control.is_registered() {
            machine.last_registered = process.control.incarnation();
            if process.data.is_damaged {
                machine.last_damaged = machine.last_registered;
            }
        }
        let topology = process.control.topology();
        if let Some(ids) = &mut self.plan.shard_ids
            && let Some((id, _)) = topology.shard_of(process.control.me())
            && topology.is_in_use(id)
            && !ids.contains(&id)
        {
            ids.push(id);
            self.checker.books.push(Book::default());
        }
        if let Some((group, shard)) = self.plan.group_of(&process.control) {
            if self.checker.observe(group, shard, topology) && self.verbose {
                let Shard { epoch, primary, nodes, in_sync, cause, .. } = shard;
                println!(
                    "{:>6} shard {group}, epoch {epoch}: {primary:?} ({cause:?}) of {nodes:?}, in sync {in_sync:?}",
                    self.now
                );
            }
        } else {
            let is_unloaded = machine.files.is_aof_corrupt;
            let log = if is_unloaded { &machine.files.aof } else { &process.data.log };
            machine.disowned = Some(position(log));
        }
        let directive = process.control.directive();
        let is_new =
            std::mem::replace(&mut process.announced, directive.number) != directive.number;
        let directive = is_new.then(|| directive.clone());
        if directive.as_ref().is_some_and(|directive| directive.duty == Duty::Fenced) {
            process.data.fence();
        }
        let wake = self.now + process.control.wake_at().saturating_sub(clock).max(1);
        if wake < process.next_tick {
            process.next_tick = wake;
            self.schedule(wake - self.now, at, Event::Tick(wake));
        }
        if let Some(directive) = directive {
            self.note(at, format_args!("{directive:?}"));
            let delay = self.rng.u64(..=self.duty_time);
            self.schedule(delay, at, Event::Obey);
        }
        for output in outputs {
            match output {
                Output::Send(to, envelope) => {
                    let bytes = keelkv_control::encode(&envelope);
                    (self.now, &bytes).hash(&mut self.trace);
                    self.sent[at] = (self.sent[at].0 + 1, self.sent[at].1 + bytes.len() as u64);
                    let decode = || keelkv_control::decode(&bytes).expect("what was encoded");
                    self.transmit(at, to, Lane::Bus, || Event::Bus(ip, decode()));
                }
                Output::Write(write) => {
                    let machine = &mut self.machines[at];
                    let (id, sync) = (write.id, write.sync);
                    machine.write(write);
                    if sync {
                        machine.synced_at =
                            machine.synced_at.max(self.now + self.rng.u64(..=self.disk_time));
                        let delay = machine.synced_at - self.now;
                        self.schedule(delay, at, Event::Synced(id));
                    }
                }
                Output::Reply(id, _) if self.stops.contains(&id) => {
                    self.note(at, format_args!("exits"));
                    self.machines[at].write_aof(true);
                    return self.machines[at].kill(&mut self.rng);
                }
                Output::Reply(id, answer) => drop(self.answers.insert(id, answer)),
            }
        }
    }
}

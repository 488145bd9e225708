//! An operator who forms the cluster in no particular order, and what counts as healthy.

use keelkv_control::{Command, Control, Millis, Request, Service, Topology};

use super::machine::Machine;
use super::world::World;

impl World {
    /// Looks at one machine, and takes the next step that it needs.
    pub fn operate(&mut self, at: usize) {
        let Some(control) = self.machines[at].control().filter(|_| !self.operator_is_away) else {
            return;
        };
        let (topology, me, plan) = (control.topology(), control.me(), &self.plan);
        let other = &self.machines[self.rng.usize(..self.machines.len())];
        let slots = plan.slots(at % plan.shards);
        let founds = at < plan.shards && self.checker.books[at].latest.is_none();
        let name = &self.machines[at].settings.profile.name;
        let takes_a_place =
            || topology.members.iter().any(|(&n, m)| n != me && m.profile.name == *name);
        let mut requests = Vec::new();
        if topology.is_unplaced(me) && founds {
            requests.push(Request::Change(Command::AddSlots(slots)));
        } else if topology.is_unplaced(me) && !takes_a_place() {
            let owner = topology.shards.values().find(|shard| {
                shard.slots.ranges().last().map(|last| *last.end()) == slots.iter().last()
            });
            let primary = owner.and_then(|shard| shard.primary);
            requests.extend(primary.map(|primary| Request::Change(Command::Replicate(primary))));
        }
        if !control.is_member()
            || other.files.node.is_some_and(|node| !topology.members.contains_key(&node))
        {
            requests.push(Request::Meet(other.bus_address()));
        } else if self.addresses.keys().next_back() != Some(&super::machine::ip(plan.machines - 1))
        {
            // Some address has changed, so seeds are needed.
            requests.push(Request::Probe(other.bus_address()));
        }
        requests.into_iter().for_each(|request| _ = self.request(at, request));
    }

    pub fn controls(&self) -> impl Iterator<Item = (usize, &Control)> {
        self.machines.iter().enumerate().filter_map(|(at, machine)| Some((at, machine.control()?)))
    }

    /// The furthest-advanced topology of the largest cluster.
    pub fn topology(&self) -> Option<&Topology> {
        let best =
            self.controls().max_by_key(|(_, c)| (c.topology().former.len(), c.raft().applied));
        best.map(|(_, control)| control.topology())
    }

    /// The machine that serves a group's slots in its latest reign.
    pub fn primary(&self, group: usize) -> Option<usize> {
        let primary = self.checker.books[group].latest.as_ref()?.primary?;
        let serves = |machine: &Machine| {
            machine.process.as_ref().is_some_and(|p| p.data.directive.service == Service::Serve)
        };
        self.machines
            .iter()
            .position(|machine| machine.files.node == Some(primary) && serves(machine))
    }

    pub fn replicas(&self, group: usize) -> Vec<usize> {
        let shard = self.checker.books[group].latest.as_ref().expect("the shard exists");
        let is_replica =
            |machine: &Machine| shard.replicas().any(|node| machine.files.node == Some(node));
        (0..self.machines.len()).filter(|&at| is_replica(&self.machines[at])).collect()
    }

    pub fn leader(&self) -> Option<usize> {
        let leaders =
            self.controls().filter(|(_, control)| control.raft().leader == Some(control.me()));
        leaders.max_by_key(|(_, control)| control.raft().term).map(|(at, _)| at)
    }

    /// One cluster of all machines, with its voters, each machine in sync, and nobody in doubt.
    pub fn is_healthy(&self) -> bool {
        self.is_whole(self.machines.len())
            && self.topology().is_some_and(|topology| topology.shards.len() == self.plan.shards)
            && (0..self.plan.shards).all(|group| self.primary(group).is_some())
    }

    /// The same of the first `count` machines, in whatever shards.
    pub fn is_whole(&self, count: usize) -> bool {
        let Some(topology) = self.topology() else { return false };
        let controls = || self.controls().take_while(|(at, _)| *at < count);
        topology.members.len() == count
            && topology.roster.len() == count
            && topology.voters.len() == [0, 1, 1, 3, 3, 5][count.min(5)]
            && topology.shards.values().all(|shard| shard.in_sync.len() == shard.nodes.len())
            && controls().count() == count
            && controls().all(|(_, control)| {
                let admitted =
                    topology.shard_of(control.me()).and_then(|(_, s)| s.in_sync.get(&control.me()));
                admitted.is_some_and(|&generation| control.is_complete(generation))
                    && control.topology() == topology
                    && control.view(None).health.values().all(|health| health.failure_reports == 0)
            })
    }

    /// Runs until the cluster is healthy and every shard has acknowledged another write.
    #[track_caller]
    pub fn settle(&mut self) {
        self.run_until("the cluster is healthy", 60_000, Self::is_healthy);
        (0..self.plan.shards.min(3)).for_each(|group| _ = self.time_to_write(group));
        assert!(self.topology().is_some_and(Topology::is_consistent));
    }

    #[track_caller]
    pub fn time_to_write(&mut self, group: usize) -> Millis {
        let last = self.checker.books[group].shown.last().copied();
        self.run_until("a write is acknowledged", 30_000, |world| {
            world.checker.books[group].shown.last().is_some_and(|&write| Some(write) != last)
        })
    }

    pub fn describe(&self) -> String {
        let line = |(at, control): (usize, &Control)| {
            let (view, topology) = (control.view(None), control.topology());
            let doubted: Vec<_> =
                view.health.iter().filter(|(_, h)| h.failure_reports > 0).map(|(n, _)| n).collect();
            let shard = topology.shard_of(view.me).map(|(_, shard)| shard);
            format!(
                "{at} {:?} in {:?} of {}, member {}, voters {:?}, doubts {doubted:?}\n  {:?} {:?} {:?} {:?}\n  {shard:?}\n",
                view.me,
                topology.cluster,
                topology.members.len(),
                view.is_member,
                topology.voters.iter().map(|id| topology.roster[id]).collect::<Vec<_>>(),
                view.raft,
                view.directive,
                view.obstacle,
                view.seeding,
            )
        };
        self.controls().take(10).map(line).collect()
    }
}

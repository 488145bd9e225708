//! Nodes that subscribe at random, restart, and lose notes.

use std::collections::VecDeque;

use super::*;

const NODES: usize = 3;
const CHANNELS: u8 = 6;

fn id(index: usize) -> NodeId {
    NodeId([index as u8; 20])
}

struct Node {
    interests: Interests,
    /// The version at which each channel was subscribed to.
    subscribed: BTreeMap<u8, u64>,
    inbox: VecDeque<(usize, Note)>,
}

impl Node {
    fn start(index: usize, incarnation: u64) -> Self {
        let mut interests = Interests::new(incarnation);
        let others = (0..NODES).filter(|&other| other != index);
        interests.set_peers(
            others.map(|other| (id(other), Standing { live: true, in_our_shard: false })).collect(),
        );
        Self { interests, subscribed: BTreeMap::new(), inbox: VecDeque::new() }
    }

    fn sends_to(&self, index: usize, channel: u8) -> bool {
        let mut found = false;
        self.interests.find_audience(Topic::Channel, &[channel], |node| found |= node == id(index));
        found
    }
}

fn step(nodes: &mut [Node], rng: &mut fastrand::Rng, time: u64, faults: bool) {
    let (index, mut out) = (rng.usize(..NODES), Outgoing::new());
    let node = &mut nodes[index];
    match rng.u8(..100) {
        0 if faults => *node = Node::start(index, time),
        1..15 if faults => {
            let channel = rng.u8(..CHANNELS);
            let present = node.subscribed.remove(&channel).is_none();
            node.interests.set_own(Topic::Channel, &[channel], present);
            if present {
                node.subscribed.insert(channel, node.interests.version());
                node.interests.send_changes(&mut out);
            }
        }
        15..25 => node.interests.tick(&mut out),
        _ => {
            if let Some((from, note)) = node.inbox.pop_front() {
                node.interests.receive(id(from), note, &mut out);
            }
        }
    }
    for (to, note) in out.into_iter().filter(|_| !faults || rng.u8(..5) > 0) {
        nodes[usize::from(to.0[0])].inbox.push_back((index, note));
    }
}

#[test]
fn a_confirmed_subscription_is_never_missed_and_an_ended_one_is_forgotten() {
    let pairs = || (0..NODES).flat_map(|a| (0..NODES).map(move |b| (a, b))).filter(|(a, b)| a != b);
    let mut confirmed = 0;
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut nodes: Vec<_> = (0..NODES).map(|index| Node::start(index, 0)).collect();
        for time in 1..2000 {
            step(&mut nodes, &mut rng, time, true);
            for (subscriber, publisher) in pairs() {
                let known = nodes[subscriber].interests.known_version();
                for (&channel, _) in
                    nodes[subscriber].subscribed.iter().filter(|(_, at)| **at <= known)
                {
                    assert!(
                        nodes[publisher].sends_to(subscriber, channel),
                        "seed {seed} at {time}"
                    );
                    confirmed += 1;
                }
            }
        }
        (0..3000).for_each(|_| step(&mut nodes, &mut rng, 0, false));
        for (subscriber, publisher) in pairs() {
            let Node { interests, subscribed, .. } = &nodes[subscriber];
            assert_eq!(interests.known_version(), interests.version(), "seed {seed}");
            for channel in 0..CHANNELS {
                let sends = nodes[publisher].sends_to(subscriber, channel);
                assert_eq!(sends, subscribed.contains_key(&channel), "seed {seed}");
            }
        }
    }
    assert!(confirmed > 10_000);
}

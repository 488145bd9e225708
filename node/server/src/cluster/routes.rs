//! Where clients are sent: from a view of the cluster to endpoints and routes.

use std::sync::Arc;

use keelkv_control::{NodeId, Profile, SLOT_COUNT, Service, Shard, Stance, View};
use keelkv_engine::{Route, Routes};

use crate::config::{Config, EndpointType};

/// How to reach a node, by the freshest news.
pub(super) struct Contact<'a> {
    pub profile: &'a Profile,
    /// Empty until the node has met another.
    pub ip: String,
}

impl<'a> Contact<'a> {
    /// `node` is a member, or this node.
    pub fn of(view: &'a View, node: NodeId) -> Self {
        let (profile, ip) = match view.topology.members.get(&node).filter(|_| node != view.me) {
            Some(member) => (&member.profile, view.health(node).bus_address.map(|at| at.ip())),
            None => (&view.profile, view.profile.ip),
        };
        let ip = match ip {
            Some(ip) if profile.ip_alias.is_empty() => ip.to_string(),
            _ => profile.ip_alias.clone(),
        };
        Self { profile, ip }
    }

    /// Empty means "the host that you are talking to".
    pub fn endpoint(&self, preferred: EndpointType) -> &str {
        match preferred {
            EndpointType::Ip => &self.ip,
            EndpointType::Hostname if self.profile.hostname.is_empty() => "?",
            EndpointType::Hostname => &self.profile.hostname,
            EndpointType::Unknown => "",
        }
    }
}

pub(crate) fn is_down(view: &View, shard: &Shard) -> bool {
    if shard.nodes.contains(&view.me) && view.directive.service == Service::Down {
        return true;
    }
    shard.primary.is_none_or(|primary| view.has_failed(primary))
}

/// `cluster_state`.
pub(super) fn is_ok(view: &View, config: &Config) -> bool {
    let mut serving = view.topology.shards.values().filter(|shard| !shard.slots.is_empty());
    view.is_member
        && view.topology.assigned_slots().len() == usize::from(SLOT_COUNT)
        && !(config.cluster_require_full_coverage && serving.any(|shard| is_down(view, shard)))
}

pub(super) fn routes(view: &View, config: &Config) -> Routes {
    let all_down = !view.is_member || config.cluster_require_full_coverage && !is_ok(view, config);
    let mut routes = Routes::default();
    for shard in view.topology.shards.values() {
        let route = if all_down { Route::Down } else { route(view, shard, config) };
        shard.slots.ranges().for_each(|range| routes.set(range, route.clone()));
    }
    hide_foreign_slots(view, &mut routes);
    let serves = !all_down && view.directive.service == Service::Serve;
    let Some((own, _)) = view.topology.shard_of(view.me).filter(|_| serves) else { return routes };
    for (slots, stance) in view.topology.stances(own) {
        for range in slots.ranges() {
            let route = match (stance, routes.get(*range.start())) {
                (Stance::Custody(round), _) => {
                    routes.set_custody(range, round);
                    continue;
                }
                (Stance::Hold, Route::Down) => Route::Down,
                (Stance::Doubt(other), _)
                    if view
                        .topology
                        .shards
                        .get(&other)
                        .is_some_and(|other| is_down(view, other)) =>
                {
                    Route::Down
                }
                (Stance::Hold | Stance::Doubt(_), _) => Route::Held,
                (Stance::Importing, otherwise) => Route::Importing(Box::new(otherwise.clone())),
                (Stance::Migrating { to, round }, _) => {
                    match view.topology.shards.get(&to).map(|shard| route(view, shard, config)) {
                        Some(Route::Moved(target)) => {
                            Route::Migrating { target: Some(target), round }
                        }
                        _ => Route::Migrating { target: None, round },
                    }
                }
            };
            routes.set(range, route);
        }
    }
    routes
}

/// Keys in another shard's slots are an atomic migration's copies, which their owner counts.
///
/// The rule does not depend on the list of migrations, since a replica can apply the log before it
/// learns of one. Tools have to find keys in slots that are unassigned or marked IMPORTING.
fn hide_foreign_slots(view: &View, routes: &mut Routes) {
    let Some((own, _)) = view.topology.shard_of(view.me) else { return };
    for (_, shard) in view.topology.shards.iter().filter(|(id, _)| **id != own) {
        shard.slots.ranges().for_each(|range| routes.set_hidden(range, true));
    }
    for &(slot, _) in view.topology.moves.importing.keys().filter(|(_, shard)| *shard == own) {
        routes.set_hidden(slot..=slot, false);
    }
}

fn route(view: &View, shard: &Shard, config: &Config) -> Route {
    let endpoint = |primary: NodeId| -> Arc<str> {
        let contact = Contact::of(view, primary);
        let host = contact.endpoint(config.cluster_preferred_endpoint_type);
        format!("{host}:{}", contact.profile.port).into()
    };
    match (shard.nodes.contains(&view.me).then_some(view.directive.service), shard.primary) {
        (Some(Service::Serve), _) => Route::Own,
        (Some(Service::Hold), _) => Route::Held,
        (Some(Service::Replica), Some(primary)) => Route::ReplicaOf(endpoint(primary)),
        (None | Some(Service::Redirect), Some(primary)) if !view.has_failed(primary) => {
            Route::Moved(endpoint(primary))
        }
        _ => Route::Down,
    }
}

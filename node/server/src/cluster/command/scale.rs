//! CLUSTER SCALE, which `keelkv cluster scale` uses.

use keelkv_control::{Command, Refusal, Request, SLOT_COUNT, Size, View};
use keelkv_engine::prelude::*;

use super::change::admin;
use super::describe::{number, text};
use super::migration::reply_with;
use crate::cluster::{Cluster, settings};

pub const SCALE: Spec = admin("scale", scale).arity(AtLeast(2)).docs(
    "7.4.0",
    "O(N) in the nodes",
    "Shows or changes the size of a cluster with seeds. Use it through `keelkv cluster scale`.",
    "[shards replicas]",
);

fn scale(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let cluster = Cluster::of(cx)?.clone();
    let mut request = Request::CatchUp;
    if !args.is_empty() {
        let (shards, replicas) = (args.int()?, args.int()?);
        args.finish()?;
        let most = settings::MAX_REPLICAS;
        if !(1..=SLOT_COUNT.into()).contains(&shards) || !(0..=most.into()).contains(&replicas) {
            return Err(
                format!("ERR Give 1 to {SLOT_COUNT} shards, and 0 to {most} replicas").into()
            );
        }
        let size = Size { shards: shards as u16, replicas: replicas as u16 };
        request = Request::Change(Command::Resize(size));
    }
    if cluster.view().seeding.outside {
        return Err(Error::new("ERR This node is not in a cluster; ask one that is"));
    }
    let work = async move {
        cluster.request(request).await?;
        Some(cluster.view()).filter(|view| !view.seeding.outside).ok_or(Refusal::NotMember)
    };
    reply_with(cx, work, |reply, view| describe(reply, &view))
}

fn describe(reply: &mut Reply, view: &View) {
    let (topology, size) = (&view.topology, view.topology.size());
    reply.map(6);
    number(reply, "shards", size.shards.into());
    number(reply, "replicas", size.replicas.into());
    // A node that has left counts until its vote has moved.
    number(reply, "nodes", topology.roster.len() as u64);
    number(reply, "scaling", topology.layout.is_changing().into());
    text(reply, "waiting", view.seeding.waiting.as_deref().unwrap_or_default());
    reply.bulk("retired");
    reply.array(topology.layout.retired.len());
    topology.layout.retired.iter().for_each(|name| reply.bulk(name));
}

//! MIGRATE. The keys' slots wait from the moment they are read until the keys are deleted, and
//! they are deleted only once the target has committed them. Other slots go on meanwhile.

use std::sync::Arc;
use std::time::Duration;

use keelkv_engine::prelude::*;
use keelkv_engine::{DbId, Round, Transit};
use keelkv_persist::dump::value_payload;
use keelkv_replication::Id;
use keelkv_replication::moves::{Parcel, flags_option};
use keelkv_types::{Item, UnixMs};
use keelkv_wire::{SlotId, encode_command, key_slot};

use crate::Node;
use crate::cluster::moves;

const SENT: &[KeyFlags] = &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE];
const LISTED: &[KeyFlags] =
    &[KeyFlags::RW, KeyFlags::ACCESS, KeyFlags::DELETE, KeyFlags::INCOMPLETE];
const FIRST_OPTION: usize = 6;

pub const COMMANDS: &[Spec] = &[Spec::new("migrate", Group::Generic, migrate)
    .arity(AtLeast(6))
    .flags(&[Flags::WRITE, Flags::MIGRATES])
    .categories(&[Category::KEYSPACE, Category::DANGEROUS])
    .keys(&[KeySpec::at(3, SENT), KeySpec::after("KEYS", -2, LISTED).through(-1, 1)])
    .key_finder(find_keys)
    .tips(&["nondeterministic_output"])
    .docs(
        "2.6.0",
        "O(N) in the size of the values",
        "Moves keys to another server.",
        "host port key destination-db timeout [COPY] [REPLACE] \
         [AUTH password | AUTH2 username password] [KEYS key [key ...]]",
    )];

#[derive(Default)]
struct Options<'a> {
    copy: bool,
    replace: bool,
    login: &'a [&'a [u8]],
    /// Where the keys are in the request.
    keys: std::ops::Range<usize>,
}

impl<'a> Options<'a> {
    fn parse(request: &'a [&'a [u8]]) -> Result<Self> {
        let (mut options, mut args) =
            (Self { keys: 3..4, ..Self::default() }, Args::new(request, FIRST_OPTION));
        while let Some(word) = args.keyword() {
            match word.upper() {
                b"COPY" => options.copy = true,
                b"REPLACE" => options.replace = true,
                b"AUTH" => options.login = args.several(1)?,
                b"AUTH2" => options.login = args.several(2)?,
                b"KEYS" if request[3].is_empty() => {
                    options.keys = request.len() - args.len()..request.len();
                    break;
                }
                b"KEYS" => {
                    return Err(Error::new(
                        "ERR When using MIGRATE KEYS option, the key argument must be set to the empty string",
                    ));
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn find_keys(request: &[&[u8]], found: &mut dyn FnMut(usize, KeyFlags)) {
    let keys = Options::parse(request).map_or(3..4, |options| options.keys);
    keys.for_each(|index| found(index, KeyFlags::RW | KeyFlags::ACCESS | KeyFlags::DELETE));
}

fn migrate(cx: &mut Ctx<'_>, mut args: Args<'_>) -> Result {
    let (request, options) = (args.all(), Options::parse(args.all())?);
    let [host, port] = [args.bytes()?, args.bytes()?].map(String::from_utf8_lossy);
    args.bytes()?;
    let (target_db, timeout) = (args.int()?, args.int()?);
    if cx.is_nested() {
        return Err(Error::new("ERR MIGRATE is not allowed inside a transaction or script"));
    }
    let mut parcel = Parcel {
        address: if host.contains(':') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        },
        login: options.login.iter().map(|word| word.to_vec()).collect(),
        target_db,
        preface: None,
        keys: Vec::new(),
        commands: Vec::new(),
        patience: Duration::from_millis(if timeout > 0 {
            timeout.min(1 << 40) as u64
        } else {
            1000
        }),
    };
    let packer = Packer {
        name: if cx.engine.is_cluster() { b"RESTORE-ASKING" } else { b"RESTORE" },
        now: cx.db.now(),
        compress: cx.db.settings().rdb_compression,
        replace: options.replace,
    };
    let mut big = Vec::new();
    for &key in &request[options.keys] {
        match (cx.db.share_if_big(key), cx.db.read_item(key)) {
            (Some(share), _) => big.push(share),
            (None, Some(item)) => packer.pack(&mut parcel, item),
            (None, None) => {}
        }
    }
    let keys = parcel.keys.iter().map(|key| &key[..]).chain(big.iter().map(Item::key));
    let slots: Vec<_> = keys.map(key_slot).collect();
    let Some(&slot) = slots.first() else {
        cx.reply.status("NOKEY");
        return Ok(());
    };
    let round = cx.db.routes().and_then(|routes| routes.get(slot).round());
    let outflow = round.map(|round| (slot, round));
    parcel.preface = outflow.map(|(slot, round)| moves::preface(slot, round));
    let node = Node::of(cx);
    let (transit, log) =
        (Transit::begin(node.engine.clone(), slots, round), node.log.point().history.id);
    let mut journey =
        Journey { node, parcel, transit, log, db: cx.db.id(), outflow, deletes: !options.copy };
    // This starts once what was read is committed. Once it sends, it runs on even if the client goes.
    cx.defer(|mut reply| async move {
        if !big.is_empty() {
            let pack = move || {
                big.iter().for_each(|item| packer.pack(&mut journey.parcel, item));
                journey
            };
            journey = tokio::task::spawn_blocking(pack).await.expect("a panic ends the process");
        }
        match tokio::spawn(journey.run()).await.expect("a panic ends the process") {
            None => reply.ok(),
            Some(error) => reply.error(error),
        }
        reply
    });
    Ok(())
}

struct Packer {
    name: &'static [u8],
    now: UnixMs,
    compress: bool,
    replace: bool,
}

impl Packer {
    fn pack(&self, parcel: &mut Parcel, item: &Item) {
        let ttl = item.deadline().map_or(0, |at| at.saturating_sub(self.now).max(1)).to_string();
        let (payload, flags) = (value_payload(item, self.compress), flags_option(item));
        let mut command = vec![self.name, item.key(), ttl.as_bytes(), &payload];
        command.extend(self.replace.then_some(b"REPLACE".as_slice()));
        command.extend(flags.iter().map(String::as_bytes));
        encode_command(&mut parcel.commands, &command);
        parcel.keys.push(item.key().into());
    }
}

struct Journey {
    node: Arc<Node>,
    parcel: Parcel,
    transit: Transit,
    /// The log's name when the keys were read.
    log: Id,
    db: DbId,
    /// Set if the slot is marked MIGRATING.
    outflow: Option<(SlotId, Round)>,
    deletes: bool,
}

impl Journey {
    /// Returns the error to reply with, if any.
    async fn run(self) -> Option<String> {
        let replication = &self.node.replication;
        let mut delivery = self.node.couriers.deliver(replication, &self.parcel).await;
        if self.deletes
            && !delivery.keys.is_empty()
            && let Err(error) =
                replication.delete_sent(&self.transit, self.log, self.db, &delivery.keys).await
        {
            delivery.error =
                Some(format!("IOERR the keys were sent, but may still be here too: {error}"));
            delivery.is_uncertain = true;
        }
        if let Some((slot, round)) = self.outflow.filter(|_| delivery.is_uncertain) {
            let Self { node, transit, .. } = self;
            tokio::spawn(async move {
                moves::doubt(&node, slot, round).await;
                drop(transit);
            });
        }
        delivery.error
    }
}

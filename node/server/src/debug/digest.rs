//! Hashes of the data that equal Redis's, so that a copy can be checked against either server.

use keelkv_engine::prelude::*;
use keelkv_types::{Hash, Item, Kind, List, Set, Str, Stream, Type, ZSet};
use keelkv_wire::double;
use sha1_smol::Sha1;

#[derive(Default)]
struct Digest([u8; 20]);

impl Digest {
    /// Adds data in a way that does not depend on the order.
    fn scatter(&mut self, data: &[u8]) {
        let hash = Sha1::from(data).digest().bytes();
        self.0.iter_mut().zip(hash).for_each(|(own, other)| *own ^= other);
    }

    /// Adds data in a way that does.
    fn chain(&mut self, data: &[u8]) {
        self.scatter(data);
        self.0 = Sha1::from(self.0).digest().bytes();
    }

    fn of(parts: &[&[u8]]) -> Self {
        let mut digest = Self::default();
        parts.iter().for_each(|part| digest.chain(part));
        digest
    }

    fn add_value(&mut self, item: &Item) {
        let type_number: u32 = match item.kind() {
            Kind::String => 0,
            Kind::List => 1,
            Kind::Set => 2,
            Kind::SortedSet => 3,
            Kind::Hash => 4,
            Kind::Stream => 6,
        };
        self.chain(&type_number.to_be_bytes());
        match item.kind() {
            Kind::String => self.chain(Str::view(item)),
            Kind::List => List::view(item).iter().for_each(|element| self.chain(element)),
            Kind::Set => Set::view(item).iter().for_each(|member| self.scatter(&member.text())),
            Kind::SortedSet => ZSet::view(item).iter().for_each(|(member, score)| {
                self.scatter(&Self::of(&[member, double::Buffer::new().format(score)]).0);
            }),
            Kind::Hash => Hash::view(item).iter().for_each(|field| {
                let mut pair = Self::of(&[&field.name.text(), &field.value.text()]);
                if field.deadline.is_some() {
                    pair.scatter(b"!!hexpire!!");
                }
                self.scatter(&pair.0);
            }),
            Kind::Stream => Stream::view(item).entries.iter().for_each(|entry| {
                self.chain(entry.id.to_string().replace('-', ".").as_bytes());
                entry.pairs().flat_map(<[_; 2]>::from).for_each(|text| self.chain(text));
            }),
        }
        if item.deadline().is_some() {
            self.scatter(b"!!expire!!");
        }
    }
}

pub fn all(cx: &mut Ctx<'_>, _: Args<'_>) -> Result {
    let mut total = Digest::default();
    for id in 0..cx.engine.databases() {
        let mut keys = Digest::default();
        let mut is_empty = true;
        cx.db.with_database(id, |db| {
            db.scan(0, usize::MAX, |item| {
                let mut key = Digest::of(&[item.key()]);
                key.add_value(item);
                keys.scatter(&key.0);
                is_empty = false;
            })
        });
        if !is_empty {
            total.chain(&u32::from(id).to_be_bytes());
            total.0.iter_mut().zip(keys.0).for_each(|(own, other)| *own ^= other);
        }
    }
    cx.reply.status(hex::encode(total.0));
    Ok(())
}

pub fn values(cx: &mut Ctx<'_>, args: Args<'_>) -> Result {
    cx.reply.array(args.len());
    for key in args.rest() {
        let mut digest = Digest::default();
        if let Some(item) = cx.db.peek(key) {
            digest.add_value(item);
        }
        cx.reply.status(hex::encode(digest.0));
    }
    Ok(())
}

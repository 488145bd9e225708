//! The elements of hashes and sets in replies.

use keelkv_engine::prelude::*;
use keelkv_types::Element;

#[inline(always)]
pub fn reply(reply: &mut Reply, element: Element<'_>) {
    match element {
        Element::Bytes(bytes) => reply.bulk(bytes),
        Element::Int(value) => reply.bulk_i64(value),
    }
}

#[inline(always)]
pub fn reply_or_null(to: &mut Reply, element: Option<Element<'_>>) {
    match element {
        Some(element) => reply(to, element),
        None => to.null(),
    }
}

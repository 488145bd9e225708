//! Checks that a case still does its work after the rounds: popping an empty list is faster than popping a full one.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use keelkv_tests::harness::{Node, Reply};

use crate::cases::Case;
use crate::load;
use crate::requests::Requests;

const MOST_PASSES: usize = 30;

/// Each command must answer with something within a few passes, unless the case says that it may miss.
pub fn check(node: &Node, case: &Case) -> Result<()> {
    let mut requests = Requests::new(&load::templates_for(node, case)?)?;
    let mut idle: Vec<_> = (0..case.run.len()).filter(|at| !case.may_miss.contains(at)).collect();
    let (mut client, mut pass) = (node.client(), Vec::new());
    for _ in 0..MOST_PASSES {
        requests.refill(&mut pass, 1, None);
        client.stream().write_all(&pass)?;
        for position in 0..case.run.len() {
            let reply = client.try_read()?;
            ensure!(reply.error().is_none(), "{reply:?}");
            idle.retain(|&at| at != position || is_nothing(&reply));
        }
        if idle.is_empty() {
            return Ok(());
        }
    }
    bail!("`{}` does nothing", case.run[idle[0]])
}

fn is_nothing(reply: &Reply) -> bool {
    match reply {
        Reply::Int(number) => (-2..=0).contains(number),
        Reply::Text(text) => text.is_empty(),
        Reply::Array(items) | Reply::Push(items) => items.iter().all(is_nothing),
        Reply::Nil | Reply::Error(_) => true,
    }
}

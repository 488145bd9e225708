//! Moves slots as an operator would.

use std::net::SocketAddr;

use super::{Client, Reply, wait_for};

/// The value of `name` in a map that came as a flat array.
#[track_caller]
pub fn entry<'a>(map: &'a Reply, name: &str) -> &'a Reply {
    &map.items().chunks(2).find(|pair| pair[0] == name).expect("the map has the name")[1]
}

/// The state in which an atomic move ends, asked of a node of its source or target.
#[track_caller]
pub fn move_outcome(client: &mut Client, id: &str) -> String {
    wait_for("the move ends", || {
        let listed = client.run(&format!("CLUSTER MIGRATION STATUS ID {id}"));
        let Reply::Array(listed) = listed else { return None };
        let state = entry(listed.first()?, "state").text();
        ["completed", "canceled", "failed"].contains(&state.as_str()).then_some(state)
    })
}

/// Moves a slot key by key, as `redis-cli --cluster reshard` does. It can be repeated after a failure.
pub fn try_move_by_keys(slot: u16, from: SocketAddr, to: SocketAddr) -> Result<(), String> {
    try_move_in_steps(slot, [from, to], false, |_| {})
}

/// The same, calling `before` with each command's name. If it `closes`, it moves one key and then
/// marks the slot as stable at the target, as `redis-cli --cluster fix` does.
pub fn try_move_in_steps(
    slot: u16,
    [from, to]: [SocketAddr; 2],
    closes: bool,
    before: impl Fn(&str),
) -> Result<(), String> {
    let connect =
        |address| Client::try_connect(address, super::PATIENCE).map_err(|error| error.to_string());
    let (mut source, mut target) = (connect(from)?, connect(to)?);
    let run = |client: &mut Client, line: String| {
        before(
            line.trim_start_matches(&format!("CLUSTER SETSLOT {slot} ")).split(' ').next().unwrap(),
        );
        match client.try_run(&line) {
            Ok(Reply::Error(error)) => Err(format!("{line}: {error}")),
            reply => reply.map_err(|error| format!("{line}: {error}")),
        }
    };
    let source_id = run(&mut source, "CLUSTER MYID".into())?.text();
    let target_id = run(&mut target, "CLUSTER MYID".into())?.text();
    run(&mut target, format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"))?;
    run(&mut source, format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"))?;
    while let [key, ..] = &run(&mut source, format!("CLUSTER GETKEYSINSLOT {slot} 1"))?.texts()[..]
    {
        run(&mut source, format!("MIGRATE {} {} {key} 0 2000", to.ip(), to.port()))?;
        if closes {
            return run(&mut target, format!("CLUSTER SETSLOT {slot} STABLE")).map(drop);
        }
    }
    run(&mut target, format!("CLUSTER SETSLOT {slot} NODE {target_id}"))?;
    run(&mut source, format!("CLUSTER SETSLOT {slot} NODE {target_id}")).map(drop)
}

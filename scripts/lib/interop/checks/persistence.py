"""Data of every type goes from a peer to keelkv and back: in a dump, in an AOF, by replication and by RESTORE.

OLDER_PEERS may list more servers to try, separated by colons.
"""
# needs: nothing

import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from harness.resp import Connection, Reply, content, is_error, items, pairs
from harness.servers import Server, peer_tool, wait_until

KEELKV = os.environ["KEELKV_BIN"]
REDIS = peer_tool("redis", "redis-server")
VALKEY = peer_tool("valkey", "valkey-server")
FAR = 9_999_999_999_999
DATABASES = ("0", "7")

State = dict[tuple[str, bytes], object]


def server(binary: str) -> Server:
    sync_at_once = [] if binary == KEELKV else ["--repl-diskless-sync-delay", "0"]
    return Server(binary, "--save", "", "--appendonly", "no", *sync_at_once)


def fill(node: Server, prefix: str, late: bool) -> None:
    """With `late`, it adds what only the later formats hold. An older server refuses some of the commands."""
    noise = random.Random(prefix)
    lines = [f"SET @int{n} {n}" for n in (0, -1, 200, -40000, 2**31, -(2**63))]
    lines += [f"SET @text{n} {'ab' * n}{noise.randbytes(n).hex()}" for n in (1, 30, 9000, 300_000)]
    for size in (3, 2000):
        numbers = [noise.randrange(-(2**62), 2**62) >> noise.randrange(62) for _ in range(size)]
        lines += [
            f"RPUSH @list{size} " + " ".join(f"{n} e{n}" for n in numbers),
            f"SADD @ints{size} " + " ".join(map(str, numbers)),
            f"SADD @set{size} " + " ".join(f"m{n}" for n in numbers),
            f"ZADD @zset{size} inf top " + " ".join(f"{n % 99 / 4} {n}" for n in numbers),
            f"HSET @hash{size} a b " + " ".join(f"f{n} {n}" for n in numbers),
            f"PFADD @hll{size} " + " ".join(map(str, numbers)),
        ]
        lines += [f"HPEXPIREAT @hash{size} {FAR} FIELDS 1 a"] * late
    lines += [f"XADD @stream {n // 3 + 1}-{n % 3} f{n % 40 // 39} {n**5} g {'v' * n}x" for n in range(350)]
    lines += [
        f"XADD @stream 500-0 wide {'w' * 16378}",
        "XDEL @stream 1-0 50-1",
        "XGROUP CREATE @stream g 0",
        "XREADGROUP GROUP g one COUNT 4 STREAMS @stream >",
        "XGROUP CREATECONSUMER @stream g idle",
        *["XNACK @stream g FAIL IDS 2 2-0 1-1"] * late,
        "XGROUP CREATE @empty g $ MKSTREAM",
        f"PEXPIREAT @list3 {FAR}",
        "SELECT 7",
        "SET @elsewhere v",
    ]
    connection = Connection(node.port)
    replies = connection.pipeline([line.replace("@", prefix).encode().split() for line in lines])
    connection.close()
    assert node.binary not in (KEELKV, REDIS) or not any(map(is_error, replies)), replies
    function = f"function_name='{prefix}f', callback=function() return 1 end, flags={{'no-writes'}}"
    node.call("FUNCTION", "LOAD", f"#!lua name={prefix}\nredis.register_function{{{function}}}")


def describe(call: Callable[..., Reply], key: bytes) -> object:
    match content(call("TYPE", key)):
        case b"string":
            return call("GET", key)
        case b"list":
            return call("LRANGE", key, "0", "-1")
        case b"set":
            return set(items(call("SMEMBERS", key)))
        case b"zset":
            return call("ZRANGE", key, "0", "-1", "WITHSCORES")
        case b"hash":
            deadline = call("HPEXPIRETIME", key, "FIELDS", "1", "a")
            return dict(pairs(call("HGETALL", key))), deadline == (b"*", b":%d" % FAR)
        case _:
            pending = [items(entry)[:2] for entry in items(call("XPENDING", key, "g", "-", "+", "99"))]
            return call("XRANGE", key, "-", "+"), pending, pairs(items(call("XINFO", "GROUPS", key))[0])[2:4]


def state(node: Server) -> State:
    connection = Connection(node.port)
    found: State = {}
    for db in DATABASES:
        connection.call("SELECT", db)
        for key in map(content, items(connection.call("KEYS", "*"))):
            found[db, key] = describe(connection.call, key), int(content(connection.call("PTTL", key))) > 0
    connection.close()
    for name in (b"first", b"second", b"third"):
        found["function", name] = node.call("FCALL", name + b"f", "0") == b":1"
    return found


def expect_same(copy: Server, original: Server) -> None:
    ours, theirs = state(copy), state(original)
    different = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    assert len(theirs) >= 25 and not different, f"{copy.binary} and {original.binary} differ in {different}"


def rewrite_aof(node: Server) -> None:
    node.call("CONFIG", "SET", "appendonly", "yes")
    idle = ("aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0")
    wait_until("the AOF is on", lambda: all(field in node.text("INFO") for field in idle))


def move_files(source: Server, target: Server) -> None:
    source.call("PING")  # Redis has then written what it acknowledged
    target.kill()
    shutil.rmtree(target.folder)
    shutil.copytree(source.folder, target.folder)
    target.start()


def check_file(tool: str, path: Path) -> None:
    result = subprocess.run([peer_tool("redis", tool), path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def by_dump(source: Server, target: Server, late: bool) -> None:
    source.call("SAVE")
    if source.binary == KEELKV:
        check_file("redis-check-rdb", source.folder / "dump.rdb")
        subprocess.run(
            ["redis-cli", "-p", str(source.port), "--rdb", source.folder / "copy"], capture_output=True, check=True
        )
        check_file("redis-check-rdb", source.folder / "copy")
    move_files(source, target)


def by_aof(source: Server, target: Server, late: bool) -> None:
    rewrite_aof(source)
    if source.binary == KEELKV:
        source.call("BGREWRITEAOF")
        rewrite_aof(source)
    fill(source, "third" if source.binary == KEELKV else "second", late)
    if source.binary == KEELKV:
        check_file("redis-check-aof", source.folder / "appendonlydir/appendonly.aof.manifest")
    target.add_settings("--appendonly", "yes")
    move_files(source, target)


def by_replication(source: Server, target: Server, late: bool) -> None:
    target.call("REPLICAOF", "127.0.0.1", str(source.port))
    wait_until("the link is up", lambda: "master_link_status:up" in target.text("INFO"))
    fill(source, "third" if source.binary == KEELKV else "second", late)
    source.call("SET", "last", source.binary)
    wait_until("the replica has caught up", lambda: target.call("GET", "last") == source.call("GET", "last"))


def by_restore(source: Server, target: Server, late: bool) -> None:
    giver, taker = Connection(source.port), Connection(target.port)
    for db in DATABASES:
        giver.call("SELECT", db)
        taker.call("SELECT", db)
        for key in map(content, items(giver.call("KEYS", "*"))):
            ttl = max(0, int(content(giver.call("PTTL", key))))
            assert taker.call("RESTORE", key, str(ttl), content(giver.call("DUMP", key))) == b"+OK", key
    giver.close()
    taker.close()
    if not is_error(functions := source.call("FUNCTION", "DUMP")):
        target.call("FUNCTION", "RESTORE", content(functions))


def there_and_back(peer: str, back: str, late: bool) -> None:
    for way in (by_dump, by_aof, by_replication, by_restore):
        with server(peer) as first, server(KEELKV) as ours, server(back) as last:
            fill(first, "first", late)
            way(first, ours, late)
            expect_same(ours, first)
            ours.call("REPLICAOF", "NO", "ONE")
            way(ours, last, late)
            expect_same(last, ours)
    print(f"{peer} -> keelkv -> {Path(back).name}{', with the later formats' * late}")


def newer_of_both(newer: str) -> None:
    """Redis leaves a dump and an AOF, of which only one has the last write."""
    with server(REDIS) as first, server(KEELKV) as ours:
        rewrite_aof(first)
        first.call("SET", "newer", "aof")
        if newer == "dump":
            first.call("CONFIG", "SET", "appendonly", "no")
            time.sleep(1.1)  # a copied dump knows its time only to the second
        first.call("SET", "newer", "dump")
        first.call("SAVE")
        if newer == "aof":
            first.call("SET", "newer", "aof")
        move_files(first, ours)
        assert ours.text("GET", "newer") == newer


newer_of_both("dump")
newer_of_both("aof")
there_and_back(REDIS, REDIS, late=True)
there_and_back(VALKEY, VALKEY, late=False)
there_and_back(VALKEY, REDIS, late=True)
for older in filter(None, os.environ.get("OLDER_PEERS", "").split(":")):
    there_and_back(older, REDIS, late=True)

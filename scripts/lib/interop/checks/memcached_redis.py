"""Redis accepts the log, the files and the DUMP payloads that hold Memcached's flags. needs: nothing"""

import shutil
from contextlib import closing

from pymemcache.client.base import Client

from harness.resp import content
from harness.servers import Server, peer_tool, wait_until
from interop.memcached import keelkv
from interop.support import expect

REDIS = peer_tool("redis", "redis-server")

with (
    keelkv() as (node, port),
    closing(Client(("127.0.0.1", port), default_noreply=False)) as client,
    Server(REDIS, "--replicaof", "127.0.0.1", str(node.port)) as replica,
    Server(REDIS) as reader,
):
    wait_until("Redis follows", lambda: "master_link_status:up" in replica.text("INFO", "replication"))
    client.set("key", "value", expire=1000, flags=7)
    client.gets("key")
    client.touch("key", 0)
    client.set("last", "done")
    wait_until("Redis has the writes", lambda: replica.call("EXISTS", "last") == b":1")
    expect([replica.text("GET", "key"), replica.call("TTL", "key")], ["value", b":-1"])
    assert "unexpected_error_replies:0" in replica.text("INFO", "stats")

    expect(reader.call("RESTORE", "copy", "0", content(node.call("DUMP", "key"))), b"+OK")
    expect(reader.text("GET", "copy"), "value")

    node.call("SAVE")
    shutil.copy(node.folder / "dump.rdb", reader.folder)
    reader.start()
    expect(reader.text("GET", "key"), "value")

    (reader.folder / "dump.rdb").unlink()
    shutil.copytree(node.folder / "appendonlydir", reader.folder / "appendonlydir")
    reader.add_settings("--appendonly", "yes")
    reader.start()
    expect(reader.text("GET", "key"), "value")

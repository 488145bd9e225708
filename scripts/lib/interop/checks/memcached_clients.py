"""memccapable, pymemcache and pylibmc, on a lone node and across a cluster's failover. needs: nothing"""

import time
from contextlib import ExitStack

import pylibmc
from pymemcache import serde
from pymemcache.client.hash import HashClient

from harness.servers import form_cluster
from interop.memcached import keelkv, run_memccapable
from interop.support import expect


def clients(ports: list[int]) -> dict[str, HashClient | pylibmc.Client]:
    addresses = [f"127.0.0.1:{port}" for port in ports]
    ketama = {"ketama_weighted": True, "cas": True, "remove_failed": 1, "retry_timeout": 1, "dead_timeout": 60}
    return {
        "pymemcache": HashClient(addresses, serde=serde.pickle_serde, default_noreply=False, retry_attempts=0),
        "pylibmc-text": pylibmc.Client(addresses, behaviors=ketama),
        "pylibmc-binary": pylibmc.Client(addresses, binary=True, behaviors=ketama),
    }


def use(name: str, client: HashClient | pylibmc.Client) -> None:
    values = {f"{name}:{number}": {"number": number} for number in range(200)}
    expect(client.set_multi(values), [])
    expect(client.get_multi(list(values)), values)
    client.set(name, 41)
    expect(client.incr(name, 1), 42)
    value, token = client.gets(name)
    expect([value, client.cas(name, 1, token), client.cas(name, 2, token)], [42, True, False])
    expect([client.touch(name, 100), client.delete(name), client.get(name)], [True, True, None])


def store_until_acknowledged(client: HashClient | pylibmc.Client, key: str, value: object) -> None:
    deadline = time.monotonic() + 30
    while True:
        try:
            if client.set(key, value):
                return
        except Exception:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, f"{key} was never stored"
        time.sleep(0.01)


with keelkv() as (node, port):
    run_memccapable(port, "a lone node")
    for name, client in clients([port]).items():
        use(name, client)

with keelkv() as (node, port):
    node.call("CONFIG", "SET", "requirepass", "secret")
    for password, is_right in [("secret", True), ("wrong", False)]:
        client = pylibmc.Client([f"127.0.0.1:{port}"], binary=True, username="default", password=password)
        try:
            is_stored = client.set("key", 1)
        except pylibmc.Error:
            is_stored = False
        expect(is_stored, is_right)

with ExitStack() as stack:
    members = [stack.enter_context(keelkv("--cluster-enabled", "yes")) for _ in range(6)]
    form_cluster([node for node, _ in members])
    run_memccapable(members[0][1], "a cluster's node")
    writers = clients([port for _, port in members])
    for name, client in writers.items():
        use(name, client)
    victim = next(node for node, _ in members if "role:master" in node.text("INFO", "replication"))
    for number in range(300):
        if number == 150:
            victim.kill()
        for name, client in writers.items():
            store_until_acknowledged(client, f"{name}:{number}", [number])
    for name, client in clients([port for node, port in members if node is not victim]).items():
        stored = {f"{name}:{number}": [number] for number in range(300)}
        expect(client.get_multi(list(stored)), stored)
    print("no acknowledged item was lost with a killed primary, or by changing the list of servers")

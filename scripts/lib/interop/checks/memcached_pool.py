"""A pool of real Memcached servers gets each key where libmemcached's ring puts it. needs: nothing"""

import ctypes
from contextlib import ExitStack, closing

from pymemcache.client.base import Client

from interop.memcached import keelkv, memcached, run_memccapable
from interop.support import expect

KETAMA_WEIGHTED = 16
KEYS = [f"key:{number}" for number in range(100_000)]


def library_places(servers: list[tuple[int, int]]) -> list[int]:
    """The port of each key's server."""
    library = ctypes.CDLL("libmemcached.so.11")
    library.memcached_create.restype = ctypes.c_void_p
    ring = ctypes.c_void_p(library.memcached_create(None))
    expect(library.memcached_behavior_set(ring, KETAMA_WEIGHTED, ctypes.c_uint64(1)), 0)
    for port, weight in servers:
        expect(library.memcached_server_add_with_weight(ring, b"127.0.0.1", port, weight), 0)
    return [servers[library.memcached_generate_hash(ring, key.encode(), ctypes.c_size_t(len(key)))][0] for key in KEYS]


def check_places(servers: list[tuple[int, int]]) -> list[int]:
    places = library_places(servers)
    pool = ",".join(f"127.0.0.1:{port}:{weight}" for port, weight in servers)
    with keelkv("--memcached-pool", pool) as (_, front), closing(Client(("127.0.0.1", front))) as client:
        client.flush_all(noreply=False)
        expect(client.set_many(dict.fromkeys(KEYS, b"v"), noreply=False), [])
    for port, _ in servers:
        own = [key for key, place in zip(KEYS, places, strict=True) if place == port]
        with closing(Client(("127.0.0.1", port))) as server:
            expect(len(server.get_many(own)), len(own))
    return places


with ExitStack() as stack:
    ports = [stack.enter_context(memcached()) for _ in range(11)]
    before, after = (check_places([(port, 1) for port in ports[:count]]) for count in (10, 11))
    check_places(list(zip(ports, [1, 2, 3, 7, 10, 1, 5], strict=False)))
    moved = sum(old != new for old, new in zip(before, after, strict=True)) / len(KEYS)
    assert 0.06 < moved < 0.13, moved
    print(f"three rings agree on {len(KEYS)} keys; an eleventh server moves {moved:.1%} of them")
    with keelkv("--memcached-pool", ",".join(f"127.0.0.1:{port}" for port in ports[:3])) as (_, front):
        run_memccapable(front, "a pool")

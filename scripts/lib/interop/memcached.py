"""What the checks of the Memcached port share."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from harness.servers import Server, reserve_port, wait_until


@contextmanager
def keelkv(*settings: str) -> Iterator[tuple[Server, int]]:
    """A node and its Memcached port."""
    port, lock = reserve_port()
    with lock, Server(os.environ["KEELKV_BIN"], "--memcached-port", str(port), *settings) as node:
        yield node, port


@contextmanager
def memcached() -> Iterator[int]:
    """The port of a real Memcached."""
    port, lock = reserve_port()

    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["memcached", "--user=nobody", "--listen=127.0.0.1", f"--port={port}", "--threads=1"]
    with lock, subprocess.Popen(command) as process:
        try:
            wait_until("Memcached listens", listens)
            yield port
        finally:
            process.kill()


def run_memccapable(port: int, what: str) -> None:
    command = ["memccapable", "-h", "127.0.0.1", "-p", str(port), "-t", "10"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    passed = done.stdout.count("[pass]")
    assert done.returncode == 0 and passed == 54, f"{what}:\n{done.stdout}{done.stderr}"
    print(f"memccapable passes {passed} tests against {what}")

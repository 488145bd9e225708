"""Server processes on free ports, in temporary folders."""

import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Self

from harness.resp import Connection, Reply, content, items

BUS_OFFSET = 10_000


def peer_tool(peer: str, name: str) -> str:
    """The path of a program that `need_peer` in tools.sh installed."""
    return str(Path(os.environ["KEELKV_TOOLS"], peer, "bin", name))


def wait_until(what: str, holds: Callable[[], bool], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {seconds} s waiting until {what}")
        time.sleep(0.01)


def reserve_port() -> tuple[int, socket.socket]:
    """A free port with a free bus port. As in the Rust harness, the UDP port of that number is the lock."""
    first, last = map(int, os.environ.get("KEELKV_TEST_PORTS", "8100-9999").split("-"))
    for port in random.sample(range(first, last + 1), last + 1 - first):
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind(("127.0.0.1", port))
            for number in (port, port + BUS_OFFSET):
                socket.create_server(("127.0.0.1", number)).close()
        except OSError:
            lock.close()
            continue
        return port, lock
    raise OSError(f"no free port in {first}-{last}")


class Server:
    """A server with redis-server's command line. It runs for the length of a `with` block."""

    def __init__(self, binary: str, *settings: str) -> None:
        self.binary = binary
        self.port, self._port_lock = reserve_port()
        self._folder = tempfile.TemporaryDirectory(prefix="keelkv-")
        self._log = Path(self._folder.name, "log")
        self.folder = Path(self._folder.name, "data")
        self.folder.mkdir()
        self._command = [binary, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder), *settings]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._folder.cleanup()
        self._port_lock.close()

    def start(self) -> None:
        """Starts the process, after killing any that runs, and waits until it serves."""
        self.kill()
        with self._log.open("ab") as log:
            # SORT ALPHA follows the locale.
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=os.environ | {"LC_ALL": "C"})
        wait_until(f"port {self.port} serves", self._is_ready)

    def add_settings(self, *settings: str) -> None:
        """They apply from the next start."""
        self._command += settings

    def _is_ready(self) -> bool:
        if not self.is_running():
            raise RuntimeError(f"{self._command[0]} ended at start-up:\n{self.log_tail()}")
        try:
            with socket.create_connection(("127.0.0.1", self.port), 5) as probe:
                probe.sendall(b"PING\r\n")
                return probe.recv(64) == b"+PONG\r\n"
        except OSError:
            return False

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def call(self, *args: bytes | str) -> Reply:
        with closing(Connection(self.port)) as connection:
            return connection.call(*args)

    def text(self, *args: bytes | str) -> str:
        return content(self.call(*args)).decode()

    def log_tail(self, lines: int = 8) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-lines:])


def form_cluster(nodes: list[Server]) -> None:
    """Makes half of the nodes primaries, and the others their replicas."""
    addresses = [f"127.0.0.1:{node.port}" for node in nodes]
    create = ["--cluster", "create", *addresses, "--cluster-replicas", "1", "--cluster-yes"]
    command = [peer_tool("redis", "redis-cli"), *create]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    if done.returncode:
        raise RuntimeError(f"cannot create the cluster:\n{done.stdout}{done.stderr}")

    def sees_all(node: Server) -> bool:
        listed = sum(len(items(entry)) - 2 for entry in items(node.call("CLUSTER", "SLOTS")))
        return listed == len(nodes) and "cluster_state:ok" in node.text("CLUSTER", "INFO")

    wait_until("every node lists every replica", lambda: all(map(sees_all, nodes)))

"""Runs real clients and tools against keelkv.

Each file in scripts/lib/interop/checks is a program (.py, .mjs or .sh) that exits with 0 if all is well.
A comment "needs: WHAT" in it says what it is given, with the ports in KEELKV_PORTS:

    nothing   no server
    nodes     six fresh nodes that have not met
    cluster   three primaries and three replicas
    failover  the same; then it runs again, to kill KEELKV_VICTIM_PID, the primary of the hash tag {b}

If ", with HTTP" follows, the nodes also listen on KEELKV_HTTP_PORTS.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from harness.servers import Server, form_cluster, reserve_port

_INTERPRETERS = {".py": [sys.executable], ".mjs": ["node"], ".sh": ["bash", "-euo", "pipefail"]}
_LIMIT_SECONDS = 300


def _run(command: list[str], variables: dict[str, str]) -> str:
    """Returns what the command printed. Whatever it leaves running is killed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
        try:
            problem = f"it exited with {status}" if (status := process.wait(_LIMIT_SECONDS)) else ""
        except subprocess.TimeoutExpired:
            problem = f"it ran for more than {_LIMIT_SECONDS} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        printed = output.read()
    if problem:
        raise RuntimeError(f"{problem}:\n{printed[-6000:]}")
    return printed


def _check(path: Path, settings: list[str]) -> Iterator[str]:
    """Yields what each run of the check printed."""
    needs = re.search(r"needs: (nothing|nodes|cluster|failover)\b(, with HTTP)?", path.read_text())
    if not needs:
        raise RuntimeError("it has no comment that says what it needs")
    command = [*_INTERPRETERS[path.suffix], str(path)]
    with ExitStack() as stack:
        nodes, http_ports = [], []
        for _ in range(0 if needs[1] == "nothing" else 6):
            server = Server(os.environ["KEELKV_BIN"], "--cluster-enabled", "yes", *settings)
            if needs[2]:
                port, lock = reserve_port()
                stack.enter_context(lock)
                http_ports.append(str(port))
                server.add_settings("--http-port", str(port))
            nodes.append(stack.enter_context(server))
        ports = [str(node.port) for node in nodes]
        variables = {"KEELKV_PORTS": " ".join(ports), "KEELKV_HTTP_PORTS": " ".join(http_ports)}
        try:
            if needs[1] in ("cluster", "failover"):
                form_cluster(nodes)
            yield _run(command, variables)
            if needs[1] == "failover":
                for node in nodes:
                    node.call("FLUSHALL")
                victim = next(node for node in nodes if node.call("EXISTS", "{b}") == b":0")
                yield _run(command, variables | {"KEELKV_VICTIM_PID": str(victim.pid)})
                if victim.is_running():
                    raise RuntimeError("it did not kill the primary")
                nodes.remove(victim)
            if not all(node.is_running() for node in nodes):
                raise RuntimeError("a node died")
        except (RuntimeError, OSError) as error:
            logs = [f"--- the log of port {node.port} ends:\n{node.log_tail(4)}" for node in nodes]
            raise RuntimeError("\n".join([str(error), *logs])) from error


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/interop", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "filters", nargs="*", metavar="FILTER", help="run only the checks whose names contain one of these"
    )
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting for every node")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    settings = [word for setting in options.set for word in f"--{setting}".split("=", 1)]
    paths = [path for path in sorted(Path(__file__).with_name("checks").iterdir()) if path.suffix in _INTERPRETERS]
    paths = [path for path in paths if any(text in path.name for text in options.filters or [""])]
    if not paths:
        parser.error("no check matches")
    failed = []
    for path in paths:
        print(path.name, flush=True)
        started = time.monotonic()
        try:
            for printed in _check(path, settings):
                print(textwrap.indent(printed.lstrip("\n"), "    "), end="", flush=True)
            print(f"    ok in {time.monotonic() - started:.1f} s", flush=True)
        except (RuntimeError, OSError) as error:
            failed.append(path.name)
            print(textwrap.indent(f"FAILED: {error}", "    "), flush=True)
    print(f"{len(paths) - len(failed)} of {len(paths)} checks passed", *failed, sep="\n  failed: ")
    return 1 if failed else 0


sys.exit(main())

"""Prometheus's tools accept our metrics, alerts and dashboard, and redis_exporter scrapes us. needs: nothing"""

import json
import os
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from harness.resp import Connection
from harness.servers import Server, form_cluster, peer_tool, reserve_port, wait_until
from interop.support import expect

MONITORING = Path(__file__).parents[4] / "deploy/monitoring"
HOSTILE = 'x"}\\'


def get(port: int) -> str:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=20) as response:
        return str(response.read().decode())


def promtool(*args: str | Path, given: str = "") -> None:
    command = [peer_tool("prometheus", "promtool"), *args]
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"


def samples(text: str) -> dict[str, float]:
    pairs = [line.rsplit(" ", 1) for line in text.split("\n") if line and not line.startswith("#")]
    found = {series: float(value) for series, value in pairs}
    expect(len(found), len(pairs))
    return found


def start(stack: ExitStack, *settings: str) -> tuple[Server, int]:
    port, lock = reserve_port()
    stack.enter_context(lock)
    return stack.enter_context(Server(os.environ["KEELKV_BIN"], "--http-port", str(port), *settings)), port


def use(node: Server) -> None:
    with closing(Connection(node.port)) as client:
        for command in ["SET {b} 1", "SET {b}2 2 EX 999", "GET {b}", "GET {b}", "GET {b}3", "LPUSH {b} x", "GET"]:
            client.call(*command.split())
        client.call("EVAL", "return {err = ARGV[1]}", "0", f"{HOSTILE} made up")


def check_metrics(port: int) -> dict[str, float]:
    text = get(port)
    promtool("check", "metrics", given=text)
    found = samples(text)
    wanted = {
        'keelkv_commands_total{command="get"}': 3,
        'keelkv_rejected_commands_total{command="get"}': 1,
        'keelkv_failed_commands_total{command="lpush"}': 1,
        'keelkv_command_duration_seconds_bucket{command="get",le="10"}': 3,
        'keelkv_errors_total{code="x\\"}\\\\"}': 1,
        'keelkv_keys{db="0"}': 2,
        'keelkv_expiring_keys{db="0"}': 1,
        "keelkv_keyspace_hits_total": 2,
        "keelkv_keyspace_misses_total": 1,
        "keelkv_primary": 1,
        "keelkv_ready": 1,
    }
    expect({series: found.get(series) for series in wanted}, wanted)
    return found


def check_monitoring(found: dict[str, float]) -> None:
    promtool("check", "rules", MONITORING / "alerts.yml")
    promtool("test", "rules", MONITORING / "alerts.test.yml")
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query:{index}", "expr": query} for index, query in enumerate(queries)]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"groups": [{"name": "dashboard", "rules": rules}]}, file)
        file.flush()
        promtool("check", "rules", file.name)
    files = [*MONITORING.iterdir(), MONITORING.parents[1] / "docs/operations.md"]
    named = {name for path in files for name in re.findall(r"\bkeelkv_\w+", path.read_text())}
    served = {series.split("{")[0] for series in found} | {"keelkv_command_duration_seconds"}
    expect(named - served, set())
    print(f"{len(queries)} dashboard queries parse; all {len(named)} metrics that are named exist")


def check_exporter(node: Server, *flags: str) -> dict[str, float]:
    port, lock = reserve_port()
    command = [peer_tool("prometheus", "prometheus-redis-exporter"), "-redis.addr", f"127.0.0.1:{node.port}"]
    command += ["-web.listen-address", f"127.0.0.1:{port}", "-export-client-list", "-include-config-metrics", *flags]

    def listens() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    def unknown_commands() -> list[str]:
        """It tries PFCOUNT on a string, so other errors are to be expected."""
        return re.findall("errorstat_ERR.*", node.text("INFO", "errorstats"))

    before = unknown_commands()
    with lock, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as exporter:
        try:
            wait_until("the exporter listens", listens)
            found = samples(get(port))
        finally:
            exporter.kill()
        log = exporter.communicate()[1]
    assert not re.search("level=(error|warn)", log), log
    expect(unknown_commands(), before)
    wanted = {"redis_up": 1, 'redis_exporter_last_scrape_error{err=""}': 0, 'redis_db_keys{db="db0"}': 2}
    wanted |= {'redis_commands_total{cmd="get"}': 3, 'redis_key_size{db="db0",key="{b}"}': 1}
    expect({series: found.get(series) for series in wanted}, wanted)
    return found


with ExitStack() as stack:
    alone, http_port = start(stack)
    use(alone)
    check_metrics(http_port)
    print(f"redis_exporter gets {len(check_exporter(alone, '-check-single-keys', '{b}'))} series from a lone node")

    members = [start(stack, "--cluster-enabled", "yes", "--availability-zone", "<b>{}") for _ in range(6)]
    form_cluster([node for node, _ in members])
    primary, http_port = members[0]
    use(primary)
    metrics = check_metrics(http_port)
    expect([metrics["keelkv_cluster_served_slots"], metrics["keelkv_shard_in_sync_copies"]], [16384, 2])
    promtool("check", "metrics", given=get(members[-1][1]))
    check_monitoring(metrics)
    exported = check_exporter(primary, "-is-cluster", "-check-single-keys", "{b}")
    expect(exported["redis_cluster_slots_ok"], 16384)
    print(f"redis_exporter gets {len(exported)} series from a cluster's primary")

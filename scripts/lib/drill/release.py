"""One install of the chart, in a namespace of its own."""

import json
import secrets
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

NAME = "keelkv"
SELECTOR = "--selector=app.kubernetes.io/name=keelkv"


class DrillError(Exception):
    """A command or a check has failed."""


def run(*command: str, given: str = "") -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if done.returncode:
        raise DrillError(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


class Release:
    def __init__(self, chart: str, helm_options: list[str], patience: int) -> None:
        self.namespace = f"keelkv-drill-{secrets.token_hex(3)}"
        self.patience = patience
        self.shards = 3
        # Later commands stay with this context, even if the current one changes.
        self.context = run("kubectl", "config", "current-context").strip()
        self.kubectl_command = ["kubectl", f"--context={self.context}", f"--namespace={self.namespace}"]
        self._helm_options = [NAME, chart, f"--kube-context={self.context}", f"--namespace={self.namespace}"]
        self._helm_options += [f"--timeout={patience}s", *helm_options]

    def kubectl(self, *args: str, given: str = "") -> str:
        return run(*self.kubectl_command, *args, given=given)

    def get(self, *args: str) -> dict[str, Any]:
        found: dict[str, Any] = json.loads(self.kubectl("get", *args, "--output=json"))
        return found

    def pods(self) -> list[dict[str, Any]]:
        return list(self.get("pods", SELECTOR)["items"])

    def helm(self, verb: str, shards: int) -> None:
        run("helm", verb, *self._helm_options, f"--set=shards={shards}", "--set=replicas=1")
        self.shards = shards

    def tool(self, verb: str, *args: str, pod: str = f"{NAME}-0") -> str:
        return self.kubectl("exec", pod, "--", "keelkv", "cluster", verb, "localhost:6379", *args)

    def status(self, pod: str = f"{NAME}-0") -> dict[str, Any]:
        status: dict[str, Any] = json.loads(self.tool("status", "--json", pod=pod))
        return status

    def a_primary(self) -> str:
        """The pod of the first shard's primary."""
        nodes = self.status()["shards"][0]["nodes"]
        (host,) = [node["address"].rsplit(":", 1)[0].strip("[]") for node in nodes if node["role"] == "primary"]
        return str(next(pod["metadata"]["name"] for pod in self.pods() if pod["status"]["podIP"] == host))

    def until(self, check: Callable[[], None]) -> None:
        """Repeats the check until it raises no error."""
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return check()
            except DrillError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(1)

    def check_health(self) -> None:
        """Every pod is ready, and sees even shards with two copies each and nothing that needs attention."""
        pods = self.pods()
        ready = [
            pod["metadata"]["name"]
            for pod in pods
            if "deletionTimestamp" not in pod["metadata"]
            and any(container["ready"] for container in pod["status"].get("containerStatuses", []))
        ]
        if not len(ready) == len(pods) == 2 * self.shards:
            raise DrillError(f"{len(ready)} of {len(pods)} pods are ready, and {2 * self.shards} should be")
        for pod in ready:
            status = self.status(pod)
            slots = [sum(last - first + 1 for first, last in shard["slots"]) for shard in status["shards"]]
            copies = [len(shard["nodes"]) for shard in status["shards"]]
            if status["attention"] or copies != [2] * self.shards or max(slots) - min(slots) > 1:
                raise DrillError(f"{pod} sees shards with {slots} slots and {copies} nodes; {status['attention']}")

    def check_no_crash(self) -> None:
        for pod in self.pods():
            if any(container["restartCount"] for container in pod["status"]["containerStatuses"]):
                raise DrillError(f"{pod['metadata']['name']} has crashed or failed its liveness probe")

    def save_logs(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        queries = {"pods.txt": ["describe", "pods"], "events.txt": ["get", "events"]}
        for pod in self.get("pods")["items"]:
            name = pod["metadata"]["name"]
            queries |= {f"{name}.log": ["logs", name], f"{name}.previous.log": ["logs", "--previous", name]}
        for file, query in queries.items():
            found = subprocess.run([*self.kubectl_command, *query], capture_output=True, check=False).stdout
            if found:
                (folder / file).write_bytes(found)

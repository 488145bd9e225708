"""`keelkv cluster canary`, in a pod of its own, since only there can it reach the other pods."""

import json
import subprocess
from typing import NamedTuple

from drill.release import NAME, DrillError, Release


class Report(NamedTuple):
    acknowledged: int
    lost: int
    longest_pause_ms: int


class Canary:
    def __init__(self, release: Release) -> None:
        # It takes its image, login and security settings from the nodes.
        spec = release.get("statefulset", NAME)["spec"]["template"]["spec"]
        node = spec["containers"][0]
        volumes = [volume for volume in spec["volumes"] if "secret" in volume]
        names = [volume["name"] for volume in volumes]
        copied = ("image", "imagePullPolicy", "securityContext", "env", "resources")
        container = {field: node[field] for field in copied} | {
            "name": "canary",
            "args": ["cluster", "canary", f"{NAME}:6379", "--json"],
            "stdin": True,
            "volumeMounts": [mount for mount in node["volumeMounts"] if mount["name"] in names],
        }
        shared = ("securityContext", "imagePullSecrets", "nodeSelector", "tolerations", "enableServiceLinks")
        own = {"restartPolicy": "Never", "containers": [container], "volumes": volumes}
        spec = {field: spec[field] for field in shared if field in spec} | own
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "canary"}, "spec": spec}
        release.kubectl("create", "--filename=-", given=json.dumps(pod))
        release.kubectl("wait", "--for=condition=Ready", "pod/canary", f"--timeout={release.patience}s")
        attach = [*release.kubectl_command, "attach", "--stdin", "--quiet", "canary"]
        self._link = subprocess.Popen(attach, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def report(self) -> Report:
        """Reads back every acknowledged write. The pause is the longest since the last report."""
        assert self._link.stdin and self._link.stdout
        try:
            self._link.stdin.write(b"\n")
            return Report(**json.loads(self._link.stdout.readline()))
        except (OSError, TypeError, ValueError) as error:
            raise DrillError("the canary has stopped") from error

    def close(self) -> None:
        self._link.kill()
        self._link.wait()

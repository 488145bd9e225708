"""What is done to the cluster. Each step starts on a healthy one."""

from collections.abc import Callable

from drill.release import NAME, SELECTOR, DrillError, Release


def replace(release: Release, *names: str) -> None:
    """Deletes objects, and waits for their successors. kubectl's own wait can hang when a name returns at once."""

    def identities() -> set[str]:
        return set(release.kubectl("get", *names, "--no-headers", "--output=custom-columns=:.metadata.uid").split())

    def are_all_new() -> None:
        if old & identities():
            raise DrillError(f"not all of {', '.join(names)} have been replaced")

    old = identities()
    release.kubectl("delete", "--wait=false", *names)
    release.until(are_all_new)


def delete_a_primary(release: Release) -> None:
    replace(release, f"pod/{release.a_primary()}")


def delete_all_pods(release: Release) -> None:
    replace(release, *[f"pod/{pod['metadata']['name']}" for pod in release.pods()])


def delete_a_primary_with_its_volume(release: Release) -> None:
    pod = release.a_primary()
    replace(release, f"persistentvolumeclaim/data-{pod}", f"pod/{pod}")


def restart_in_turn(release: Release) -> None:
    release.kubectl("rollout", "restart", f"statefulset/{NAME}")


def add_a_shard(release: Release) -> None:
    password = release.get("secrets", SELECTOR)["items"]
    release.helm("upgrade", release.shards + 1)
    if [old["data"] for old in password] != [new["data"] for new in release.get("secrets", SELECTOR)["items"]]:
        raise DrillError("the upgrade changed the password")


def remove_a_shard_undrained(release: Release) -> None:
    try:
        release.helm("upgrade", release.shards - 1)
    except DrillError:
        if "none may be stopped yet" in release.kubectl("logs", f"job/{NAME}-is-drained"):
            return
        raise
    raise DrillError("the chart let pods go that were not drained")


def remove_a_shard(release: Release) -> None:
    release.tool("scale", "--shards", str(release.shards - 1))
    release.helm("upgrade", release.shards - 1)


STEPS: dict[str, Callable[[Release], None]] = {
    "delete-primary": delete_a_primary,
    "delete-all": delete_all_pods,
    "delete-volume": delete_a_primary_with_its_volume,
    "rollout-restart": restart_in_turn,
    "scale-up": add_a_shard,
    "refuse-undrained": remove_a_shard_undrained,
    "scale-down": remove_a_shard,
}

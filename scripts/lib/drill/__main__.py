"""Installs the Helm chart in a new namespace of the current kubectl context, and puts it through faults under a client
that records acknowledged writes. After each step the cluster must be healthy, with none of them lost. The namespace is
deleted at the end.
"""

import argparse
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from drill.canary import Canary
from drill.release import NAME, DrillError, Release
from drill.steps import STEPS

# Only the tests' load has to fit, so the pods ask for little.
SMALL = "resources.requests.cpu=50m,resources.requests.memory=64Mi,resources.limits.memory=256Mi,persistence.size=1Gi"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/kubernetes", description=__doc__)
    parser.add_argument("image", help="a keelkv image that the cluster can use, as REPOSITORY:TAG")
    parser.add_argument("steps", nargs="*", metavar="step", help=f"of {', '.join(STEPS)}; all by default")
    parser.add_argument("--chart", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a value for the chart")
    parser.add_argument("--create", metavar="FILE", help="objects to create first, such as a TLS Secret")
    parser.add_argument("--patience", type=int, default=300, metavar="SECONDS", help="for each wait (%(default)s)")
    parser.add_argument("--logs", type=Path, default="target/kubernetes", help="where a failure leaves the pods' logs")
    options = parser.parse_intermixed_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}")
    if ":" not in options.image.rsplit("/")[-1]:
        parser.error("the image needs a tag")
    return options


def settle(release: Release) -> None:
    release.kubectl("rollout", "status", f"statefulset/{NAME}", f"--timeout={release.patience}s")
    release.until(release.check_health)
    release.check_no_crash()


def show(*cells: object) -> None:
    print("{:<18}{:>8}{:>15}{:>14}{:>6}".format(*cells), flush=True)


def drill(release: Release, steps: list[str]) -> None:
    show("step", "took", "longest pause", "acknowledged", "lost")
    started = time.monotonic()
    release.helm("install", release.shards)
    settle(release)
    with closing(Canary(release)) as canary:
        acknowledged = 0
        for name in ["install", *steps]:
            if name in STEPS:
                started = time.monotonic()
                STEPS[name](release)
                settle(release)
            took = time.monotonic() - started
            time.sleep(3)  # so that a pause at the step's end is counted in full
            report = canary.report()
            show(name, f"{took:.0f} s", f"{report.longest_pause_ms} ms", report.acknowledged, report.lost)
            if report.lost or report.acknowledged == acknowledged:
                raise DrillError("acknowledged writes were lost" if report.lost else "no write was acknowledged")
            acknowledged = report.acknowledged


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    repository, tag = options.image.rsplit(":", 1)
    helm_options = [f"--set-string=image.repository={repository},image.tag={tag}"]
    release = Release(options.chart, helm_options + [f"--set={it}" for it in [SMALL, *options.set]], options.patience)
    print(f"Using the namespace {release.namespace} in the context {release.context}", flush=True)
    release.kubectl("create", "namespace", release.namespace)
    try:
        release.kubectl("label", "namespace", release.namespace, "pod-security.kubernetes.io/enforce=restricted")
        if options.create:
            release.kubectl("create", f"--filename={options.create}")
        drill(release, options.steps or list(STEPS))
    except DrillError as error:
        folder = options.logs / release.namespace
        release.save_logs(folder)
        raise DrillError(f"{error}\nThe pods' logs are in {folder}") from error
    finally:
        release.kubectl("delete", "namespace", release.namespace, f"--timeout={options.patience}s")


try:
    main()
except (DrillError, FileNotFoundError) as error:
    sys.exit(f"FAILED: {error}")

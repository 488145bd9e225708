"""Sends seeded random commands to a server and to real Redis, and reports where replies or data differ."""

import argparse
import itertools
import os
import signal
import sys
import time
from contextlib import ExitStack

from differential import episodes
from differential.coverage import uncovered_words
from differential.grammar import Draw
from differential.report import Report
from differential.rig import Rig
from harness.servers import Server, peer_tool

_SETTINGS = ("--save", "", "--appendonly", "no")
_PROMPT_SYNC = ("--repl-diskless-sync-delay", "0")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/differential", description=__doc__)
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help=f"{', '.join(episodes.FAMILY_NAMES)} (default: all)"
    )
    parser.add_argument("--count", type=int, default=50_000, help="commands to compare (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="(default: %(default)s)")
    parser.add_argument("--server", default=os.environ.get("KEELKV_BIN"), help="the binary (default: a debug build)")
    parser.add_argument("--no-replica", action="store_true", help="do not start a replica and compare its data")
    parser.add_argument("--encodings", action="store_true", help="compare OBJECT ENCODING too")
    parser.add_argument("--skip", default="", metavar="A,B", help="leave out commands with any of these words")
    parser.add_argument(
        "--max-differences", type=int, default=20, help="stop at this many kinds (default: %(default)s)"
    )
    options = parser.parse_args()
    if unknown := set(options.families) - set(episodes.FAMILY_NAMES):
        parser.error(f"no family is called {unknown.pop()}")
    return options


def _names(words: set[bytes]) -> str:
    return b" ".join(sorted(words)).decode()


def _compare(rig: Rig, options: argparse.Namespace) -> bool:
    """Whether the servers agreed on everything."""
    missing = (rig.missing_commands() & episodes.WORDS) | rig.missing_settings()
    skipped = {word.upper().encode() for word in options.skip.split(",") if word}
    report = Report(rig)
    started = time.monotonic()
    for number, family in enumerate(itertools.cycle(options.families or episodes.FAMILY_NAMES)):
        if rig.compared >= options.count or report.distinct >= options.max_differences:
            break
        draw = Draw(f"{options.seed} {family} {number}")
        protocol = draw.choice([2, 3])
        steps = episodes.generate(family, draw, options.encodings)
        if missing or skipped:
            steps = [
                step
                for step in steps
                if not any(command[0].upper() in missing or missing & set(command[2:3]) for command in step)
                and not any(arg.upper() in skipped for command in step for arg in command)
            ]
        for difference in rig.play(steps, protocol):
            report.add(difference, steps, protocol, f"{family}, episode {number}")
    seconds = time.monotonic() - started
    print(
        f"\n{rig.compared} commands with seed {options.seed} in {seconds:.1f} s: "
        f"{report.total} differences of {report.distinct} kinds"
    )
    if missing:
        print(f"FAILED: the server lacks these, so they were not compared: {_names(missing)}")
    return not (report.total or missing)


def main() -> int:
    options = _parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    binary = os.path.abspath(options.server)
    with ExitStack() as stack:
        reference = stack.enter_context(Server(peer_tool("redis", "redis-server"), *_SETTINGS, *_PROMPT_SYNC))
        if uncovered := uncovered_words(reference):
            sys.exit(f"No template has these commands or options: {_names(uncovered)}")
        tested = stack.enter_context(Server(binary, *_SETTINGS))
        # Redis logs a few malformed commands that its own replica then skips, such as MSETEX with two PX options.
        skip_errors = ["--propagation-error-behavior", "ignore"]
        followers = [(reference, reference, []), (tested, tested, []), (tested, reference, skip_errors)]
        replicas = [
            stack.enter_context(Server(like.binary, *_SETTINGS, *extra, "--replicaof", "127.0.0.1", str(primary.port)))
            for like, primary, extra in ([] if options.no_replica else followers)
        ]
        return 0 if _compare(Rig(reference, tested, replicas), options) else 1


sys.exit(main())

"""What the Python checks share."""

import asyncio
import inspect
import os
import signal
import time
from collections.abc import Callable
from typing import Any

PORTS = [int(port) for port in os.environ.get("KEELKV_PORTS", "").split()]
# One key for each of the three shards.
KEYS = ["{b}key", "{c}key", "{a}key"]


def expect(actual: object, expected: object) -> None:
    assert actual == expected, f"expected {expected!r}, got {actual!r}"


async def _result(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


async def ride_out_failover(put: Callable[[str, str], Any], get: Callable[[str], Any]) -> None:
    """In a failover run, kills the primary amid writes and checks them all. `put` and `get` may be async."""
    if not (victim := os.environ.get("KEELKV_VICTIM_PID")):
        return
    longest_pause, errors = 0.0, 0
    for number in range(100):
        started = time.monotonic()
        if number == 50:
            os.kill(int(victim), signal.SIGKILL)
        while True:
            try:
                await _result(put(f"{{b}}{number}", str(number)))
                break
            except Exception:
                errors += 1
                if time.monotonic() - started > 30:
                    raise
                await asyncio.sleep(0.01)
        longest_pause = max(longest_pause, time.monotonic() - started)
    for number in range(100):
        expect(await _result(get(f"{{b}}{number}")), str(number).encode())
    print(f"recovered from a killed primary in {longest_pause * 1000:.0f} ms, raising {errors} errors")

"""Latencies request by request, from ringkv-loadgen's `--trace`."""

import csv
from pathlib import Path

from .options import BenchError

Window = tuple[float, float]
FREEZE = (
    "A freeze is a time of over 3 ms in which a real-time thread that sleeps for 1 ms did not run."
)


def requests(trace: Path, ok: bool, outside_freezes: bool = False) -> list[Window]:
    """When each request that succeeded, or each that failed, was due and when it ended."""
    with trace.open() as file:
        return [
            (int(due) / 1e6, (int(due) + int(latency)) / 1e6)
            for due, latency, succeeded, in_freeze in csv.reader(file)
            if succeeded == str(int(ok)) and not (outside_freezes and in_freeze == "1")
        ]


def due_within(windows: list[Window], spans: list[Window]) -> list[Window]:
    return [it for it in windows if any(start <= it[0] <= end for start, end in spans)]


def percentile_ms(windows: list[Window], percent: float) -> float:
    if not windows:
        raise BenchError("no request fell in the time that was to be measured")
    lengths = sorted(end - start for start, end in windows)
    return 1000 * lengths[int(len(lengths) * percent / 100)]

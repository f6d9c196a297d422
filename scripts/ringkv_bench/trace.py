"""Latencies request by request, and the machine's own freezes to set beside them."""

import bisect
import csv
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from .options import BenchError

Window = tuple[float, float]
PROBE_SECONDS = 0.001
FREEZE_SECONDS_MIN = 0.003


def requests(trace: Path, ok: bool) -> list[Window]:
    """When each request that succeeded, or each that failed, was due and when it ended."""
    with trace.open() as file:
        rows = (row for row in csv.reader(file) if row[2] == str(int(ok)))
        return [(int(due) / 1e6, (int(due) + int(latency)) / 1e6) for due, latency, _ in rows]


def percentile_ms(windows: list[Window], percent: float) -> float:
    if not windows:
        raise BenchError("no request fell in the time that was to be measured")
    lengths = sorted(end - start for start, end in windows)
    return 1000 * lengths[int(len(lengths) * percent / 100)]


def outside(windows: list[Window], freezes: list[Window]) -> list[Window]:
    ends = [end for _, end in freezes]

    def is_clear(start: float, end: float) -> bool:
        after = bisect.bisect(ends, start)
        return after == len(freezes) or freezes[after][0] > end

    return [window for window in windows if is_clear(*window)]


def probe(pipe: Connection) -> None:
    # Without real-time priority, waiting for a busy CPU looks like a freeze too.
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    freezes, before = [], time.time()
    while not pipe.poll(PROBE_SECONDS):
        if (now := time.time()) - before > PROBE_SECONDS + FREEZE_SECONDS_MIN:
            freezes.append((before, now))
        before = now
    pipe.send(freezes)


@contextmanager
def watching_for_freezes() -> Iterator[list[Window]]:
    """The list is filled when the block ends."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=probe, args=(theirs,), daemon=True).start()
    freezes: list[Window] = []
    yield freezes
    ours.send(None)
    freezes.extend(ours.recv())

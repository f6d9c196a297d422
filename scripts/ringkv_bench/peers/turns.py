"""Systems that take turns at a cell, and the record of their runs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from statistics import median
from typing import Any

from ..load import Load, Result
from ..machine import server_and_client_cpus
from ..options import size_name
from ..process import Server
from ..report import Report, figure, progress
from ..servers import Site

SHAPES = {"64x1": (64, 1), "4x64": (4, 64)}
TEN_TO_ONE = 10 / 11
RATE = "ops_per_second"
# Bulky, and of no use to a table.
UNRECORDED = ("ops_each_second", "later_steps", "preload", "verify", "lost_writes")

Turn = Callable[[], Result]


@dataclass(frozen=True)
class Group:
    """Cells that share their servers and data. `run` is given those that were chosen."""

    cells: list[str]
    run: Callable[["Bench", list[str]], None]


def in_both_shapes(kind: str, value_bytes: int) -> list[str]:
    return [f"{kind}-{size_name(value_bytes)}-{shape}" for shape in SHAPES]


def shape_of(cell: str) -> tuple[int, int]:
    return SHAPES[cell.rpartition("-")[2]]


@contextmanager
def running(servers: Mapping[str, Server]) -> Iterator[None]:
    """The servers are all stopped, but for one that is `awake`."""
    with ExitStack() as stack:
        for server in servers.values():
            stack.enter_context(server).freeze()
        yield
    for server in servers.values():
        server.discard()


@contextmanager
def awake(server: Server) -> Iterator[None]:
    server.resume()
    yield
    server.freeze()
    # The kernel would otherwise write a peer's dirty pages during the next system's turn.
    os.sync()


class Bench:
    def __init__(self, site: Site, report: Report) -> None:
        self.site, self.options, self.report = site, site.options, report
        self.server_cpu, self.client_cpu = server_and_client_cpus()
        self.runs: dict[str, dict[str, list[Result]]] = report.runs
        self.seeds = count(1)

    def seconds(self, in_a_full_run: float) -> float:
        return self.options.seconds or in_a_full_run

    def load(self, keys: int, value_bytes: int, reads: float, shape: tuple[int, int]) -> Load:
        return Load(self.options, keys, value_bytes, reads, *shape, self.client_cpu)

    def flags(self) -> list[str]:
        """A seed used before would ask for the keys that its run left in the cache."""
        return ["--freezes", f"--seed={next(self.seeds)}"]

    def explain(self, method: str) -> None:
        if method not in self.report.method:
            self.report.method.append(method)

    def record(self, cell: str, system: str, result: Result) -> None:
        kept: dict[str, Any] = {k: v for k, v in result.items() if k not in UNRECORDED}
        for name in ("outside_freezes", "freezes"):
            kept |= {f"{name}_{part}": value for part, value in kept.pop(name, {}).items()}
        self.runs.setdefault(cell, {}).setdefault(system, []).append(kept)
        progress(f"{cell} {system}: {figure(result[RATE])} ops/s")

    def take_turns(self, cell: str, turns: Mapping[str, Turn]) -> None:
        for _ in range(self.options.repeats):
            for system, turn in turns.items():
                self.record(cell, system, turn())

    def median(self, cell: str, system: str, column: str = RATE) -> float | None:
        values = [run[column] for run in self.runs[cell].get(system, []) if column in run]
        return float(median(values)) if values else None

    def ratio(self, cell: str, system: str, other: str, column: str = RATE) -> float | None:
        ours, theirs = self.median(cell, system, column), self.median(cell, other, column)
        return ours / theirs if ours is not None and theirs else None

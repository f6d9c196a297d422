"""Puts, cached gets and their mix, on one core."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from .. import servers
from ..load import Load, Result
from ..options import BLOB_BYTES, size_name
from ..process import Server
from ..servers import Ringkv, in_words
from . import tools
from .turns import SHAPES, TEN_TO_ONE, Bench, Group, awake, in_both_shapes, running, shape_of

RINGKV_SETTINGS = {"shards": "1", "memory": "2GiB"}
KVROCKS_MIX_SETTINGS = servers.KVROCKS_READ_SETTINGS | {"workers": "16"}
# Nothing is written while gets are timed, and one worker would sync each key of the preload alone.
KVROCKS_GET_SETTINGS = servers.KVROCKS_READ_SETTINGS | {
    "workers": "1",
    "rocksdb.write_options.sync": "no",
}


@dataclass(frozen=True)
class Workload:
    name: str
    value_bytes: int
    keys: int
    reads: float
    seconds: float
    kvrocks_settings: dict[str, str]


WORKLOADS = [
    Workload("put", 100, 2_000_000, 0, 8, {"workers": "64"}),
    Workload("put", BLOB_BYTES, 100_000, 0, 8, {"workers": "16"}),
    Workload("get-cached", 100, 100_000, 1, 2, KVROCKS_GET_SETTINGS),
    Workload("get-cached", BLOB_BYTES, 20_000, 1, 2, KVROCKS_GET_SETTINGS),
    Workload("mix", 100, 100_000, TEN_TO_ONE, 4, KVROCKS_MIX_SETTINGS),
    Workload("mix", BLOB_BYTES, 20_000, TEN_TO_ONE, 4, KVROCKS_MIX_SETTINGS),
]


@contextmanager
def serving(bench: Bench, workload: Workload, with_valkey: bool) -> Iterator[dict[str, Server]]:
    """The chosen systems, each with the keys in its cache if the workload reads them."""
    site, cpu, systems = bench.site, bench.server_cpu, bench.options.systems
    chosen: dict[str, Server] = {}
    if "ringkv" in systems:
        chosen["ringkv"] = Ringkv(site, 0, cpu, RINGKV_SETTINGS)
    if "kvrocks" in systems:
        chosen["kvrocks"] = servers.kvrocks(
            site, cpu, workload.value_bytes, workload.kvrocks_settings
        )
    if "valkey" in systems and with_valkey:
        chosen["valkey"] = servers.valkey(site, 2, cpu, {})
    bench.explain(
        f"With its data in memory, ringkv has {in_words(RINGKV_SETTINGS)}. Kvrocks always has "
        f"{in_words(servers.KVROCKS_SETTINGS)}, and for 10 KB "
        f"{in_words(servers.KVROCKS_BLOB_SETTINGS)}. Valkey has "
        f"{in_words(servers.VALKEY_SETTINGS)}, so it never pays to compact its log."
    )
    with running(chosen):
        load = load_of(bench, workload, SHAPES["64x1"])
        for server in chosen.values() if workload.reads else ():
            with awake(server):
                load.run([server], 0, "--preload")
                server.settle(0.3)
                load.run([server], 0, "--verify")
        yield chosen


def load_of(bench: Bench, workload: Workload, shape: tuple[int, int]) -> Load:
    keys = bench.options.scaled(workload.keys)
    return bench.load(keys, workload.value_bytes, workload.reads, shape)


def run(workload: Workload, bench: Bench, cells: list[str]) -> None:
    seconds = bench.seconds(workload.seconds)
    # The mix has no target against Valkey, and valkey-benchmark cannot make it.
    is_pure = workload.reads in (0, 1)

    def turn(server: Server, load: Load) -> Result:
        with awake(server):
            return load.measure(server, seconds, *bench.flags())

    with serving(bench, workload, with_valkey=is_pure) as chosen:
        loads = {cell: load_of(bench, workload, shape_of(cell)) for cell in cells}
        for cell, load in loads.items():
            bench.take_turns(cell, {name: partial(turn, it, load) for name, it in chosen.items()})
        for cell, load in loads.items() if is_pure else ():
            for system in (system for system in chosen if system != "ringkv"):
                with awake(chosen[system]):
                    tools.cross_check(bench, cell, system, chosen[system], load)
    start = "after a preload and one read of each" if workload.reads else "from an empty directory"
    bench.explain(
        f"{workload.name}-{size_name(workload.value_bytes)}: runs of {seconds:g} s on "
        f"{bench.options.scaled(workload.keys):,} keys, {start}"
        f"{'' if is_pure else ', with 10 reads to 1 write'}. "
        f"Kvrocks has {in_words(workload.kvrocks_settings)}."
    )


GROUPS = [Group(in_both_shapes(it.name, it.value_bytes), partial(run, it)) for it in WORKLOADS]

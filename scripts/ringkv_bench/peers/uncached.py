"""Gets and scans of data many times larger than the cache."""

from contextlib import nullcontext
from functools import partial

from .. import machine, servers
from ..load import Load, Result
from ..options import BLOB_BYTES, size_name
from ..process import Server
from ..servers import Ringkv, in_words
from . import tools
from .turns import SHAPES, Bench, Group, Turn, awake, in_both_shapes, running, shape_of

SCAN = "scan"
FIO_CELL = "get-uncached-100B-4x64"
KEYS = {100: 8_000_000, BLOB_BYTES: 200_000}
SCAN_ROWS = 4_000_000
ROWS_PER_CUSTOMER = 100
ROW_BYTES = 250
SECONDS = 3
CACHE_MIB = 64
# A node's cache gets about half of its memory.
RINGKV_SETTINGS = {"shards": "1", "memory": f"{2 * CACHE_MIB}MiB"}
KVROCKS_LOAD_SETTINGS = servers.KVROCKS_READ_SETTINGS | {
    "workers": "1",
    "rocksdb.write_options.sync": "no",
    "rocksdb.write_options.disable_wal": "yes",
}
KVROCKS_SETTINGS = servers.KVROCKS_READ_SETTINGS | {
    "workers": "8",
    "rocksdb.block_cache_size": str(CACHE_MIB),
}


def loaded_kvrocks(bench: Bench, load: Load) -> Server:
    """Not yet started, and with all its data in tables."""
    kvrocks = partial(servers.kvrocks, bench.site, bench.server_cpu, load.value_bytes)
    with kvrocks(KVROCKS_LOAD_SETTINGS) as peer:
        load.preload([peer])
        peer.settle(0.5)
        peer.stop()
    return kvrocks(KVROCKS_SETTINGS)


def gets(value_bytes: int, bench: Bench, cells: list[str]) -> None:
    keys, seconds = bench.options.scaled(KEYS[value_bytes]), bench.seconds(SECONDS)
    filling = bench.load(keys, value_bytes, 1, SHAPES["4x64"])
    chosen: dict[str, Server] = {}
    if "ringkv" in bench.options.systems:
        chosen["ringkv"] = Ringkv(bench.site, 0, bench.server_cpu, RINGKV_SETTINGS)
    if "kvrocks" in bench.options.systems:
        chosen["kvrocks"] = loaded_kvrocks(bench, filling)

    def turn(server: Server, load: Load) -> Result:
        is_direct = isinstance(server, Ringkv)
        evicted = machine.kept_evicted(server.directory, bench.client_cpu)
        with awake(server), nullcontext() if is_direct else evicted:
            return load.measure(server, seconds, *bench.flags())

    with running(chosen):
        for server in chosen.values():
            with awake(server):
                if isinstance(server, Ringkv):
                    filling.preload([server])
                    server.ask("flush")
                server.settle(0.5)
            turn(server, filling)
        for cell in cells:
            load = bench.load(keys, value_bytes, 1, shape_of(cell))
            turns: dict[str, Turn] = {name: partial(turn, it, load) for name, it in chosen.items()}
            if cell == FIO_CELL:
                turns["fio"] = tools.fio(bench, keys * value_bytes, seconds)
            bench.take_turns(cell, turns)
            if peer := chosen.get("kvrocks"):
                with awake(peer), machine.kept_evicted(peer.directory, bench.client_cpu):
                    tools.cross_check(bench, cell, "kvrocks", peer, load)
    bench.explain(
        f"Uncached gets: ringkv has {in_words(RINGKV_SETTINGS)}, about half of it cache, and reads "
        f"directly. Kvrocks has {in_words(KVROCKS_SETTINGS)}. It has no direct reads, so its files "
        "are dropped from the page cache (`POSIX_FADV_DONTNEED`) before each run and every "
        f"{machine.EVICTION_PERIOD_SECONDS} s during it, from the load's CPU. No compaction is "
        "forced, and an untimed run brings indexes into each cache."
    )
    bench.explain(f"get-uncached-{size_name(value_bytes)}: runs of {seconds:g} s on {keys:,} keys.")


def scan(bench: Bench, _: list[str]) -> None:
    rows, seconds = bench.options.scaled(SCAN_ROWS), bench.seconds(SECONDS)
    load = bench.load(rows, ROW_BYTES, 1, (4, 16))
    ledger = ["--workload=ledger", "--isins=0", f"--customers={max(1, rows // ROWS_PER_CUSTOMER)}"]
    node = Ringkv(bench.site, 0, bench.server_cpu, RINGKV_SETTINGS)

    def turn() -> Result:
        with awake(node):
            return load.measure(node, seconds, *ledger, *bench.flags())

    with running({"ringkv": node}):
        with awake(node):
            load.preload([node], *ledger)
            node.ask("compact")
            node.settle(0.5)
        turn()
        bench.explain(
            f"scan: the newest 50 of a customer's {ROWS_PER_CUSTOMER} rows of {ROW_BYTES} B, among "
            f"{rows:,} rows, fully compacted, at 4x16 for {seconds:g} s. ringkv has "
            f"{in_words(RINGKV_SETTINGS)}."
        )
        rocksdb = tools.rocksdb_seeks(bench, rows, ROW_BYTES, CACHE_MIB << 20, seconds)
        bench.take_turns(SCAN, {"ringkv": turn, **rocksdb})


GROUPS = [
    *(Group(in_both_shapes("get-uncached", size), partial(gets, size)) for size in KEYS),
    Group([SCAN], scan),
]

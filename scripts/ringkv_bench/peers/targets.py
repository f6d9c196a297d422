"""What ringkv is meant to reach, and whether the runs did."""

from ..load import faults
from ..options import BLOB_BYTES
from .scaling import CLUSTER, ONE_SHARD, QUORUM, SHARDS, TWO_SHARDS
from .tails import CURVE, TAIL
from .turns import RATE, Bench, in_both_shapes
from .uncached import FIO_CELL, SCAN

AGAINST_KVROCKS = [
    cell
    for kind in ("put", "get-cached", "get-uncached", "mix")
    for value_bytes in (100, BLOB_BYTES)
    for cell in in_both_shapes(kind, value_bytes)
]
CLUSTER_RATE_MIN = 51_000
DISK_READS_MIN = 0.85


def judge(bench: Bench) -> None:
    """A target whose cell or peer was not run is left out."""
    report = bench.report

    def ratios(cells: list[str], system: str, other: str, column: str) -> dict[str, float]:
        found = {it: bench.ratio(it, system, other, column) for it in cells if it in bench.runs}
        return {cell: ratio for cell, ratio in found.items() if ratio is not None}

    def faster(number: int, cells: list[str], peer: str, name: str, bound: float) -> None:
        for cell, ratio in ratios(cells, "ringkv", peer, RATE).items():
            report.at_least(f"{number}. {cell}: over {name}", ratio, bound, "x")

    faster(1, AGAINST_KVROCKS, "kvrocks", "Kvrocks", 2)
    faster(2, ["put-100B-4x64", "get-cached-100B-4x64"], "valkey", "Valkey", 2)
    unpipelined = ["put-100B-64x1", "get-cached-100B-64x1", "get-cached-10KB-64x1"]
    faster(3, unpipelined, "valkey", "Valkey", 1.1)
    faster(4, [FIO_CELL], "fio", "fio's random 4 KiB reads", 0.6)
    for cell, ratio in ratios([TAIL], "ringkv", "kvrocks", "p99_us").items():
        report.at_most(f"5. {cell}: p99 during compaction, over Kvrocks'", ratio, 0.5, "x")
    faster(6, QUORUM, "valkey", "Valkey with two replicas", 2)
    if CLUSTER in bench.runs:
        what = f"7. {CLUSTER}: the blob workload on three nodes"
        report.at_least(what, bench.median(CLUSTER, "ringkv") or 0, CLUSTER_RATE_MIN, " req/s")
    for cell, ratio in ratios(list(SHARDS), TWO_SHARDS, ONE_SHARD, "server_cpu_us_per_op").items():
        report.at_most(f"8. {cell}: CPU per operation, two over one", ratio, 1.15, "x")
    faster(9, [SCAN], "rocksdb", "RocksDB's seek and 50 rows", 2)
    faster(9, [SCAN], "rocksdb, 64 threads", "the same with 64 threads", 2)
    check_the_runs(bench)


def check_the_runs(bench: Bench) -> None:
    reads = [
        figure
        for cell, systems in bench.runs.items()
        if cell == SCAN or "uncached" in cell
        for system in systems
        if (figure := bench.median(cell, system, "disk_reads_per_op")) is not None
    ]
    if reads:
        what = "Uncached cells: the fewest disk reads per operation of any system"
        bench.report.at_least(what, min(reads), DISK_READS_MIN)

    count = 0
    for cell, systems in bench.runs.items():
        for system, runs in systems.items():
            checked = [run for run in runs if "errors" in run]
            count += faults(checked, "misses")
            # A rate may be offered that a system cannot serve. In `tail` only a peer is excused.
            if cell.startswith(CURVE) or (cell == TAIL and system != "ringkv"):
                count -= sum(run["errors"] for run in checked)
    bench.report.none("Errors, misses, and wrong or stale values", count)

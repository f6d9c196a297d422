"""The headline report: ringkv beside Kvrocks, Valkey, RocksDB and the bare disk.

The cells are in `cached`, `uncached`, `tails` and `scaling`. In each, the systems take `turns`
under ringkv-loadgen or one of the other `tools`. `targets` and `page` make the report of the runs.
"""

import time

from ..options import BLOB_BYTES, versions
from ..report import Report, progress
from ..servers import Site
from . import cached, page, scaling, tails, targets, tools, uncached
from .turns import Bench

GROUPS = [*cached.GROUPS, *uncached.GROUPS, *tails.GROUPS, *scaling.GROUPS]
LEAD = (
    "Every figure is from one run on one machine, with every write synced. "
    "[profiles.md](profiles.md) shows where the time goes."
)


def method(bench: Bench) -> list[str]:
    return [
        "A server is pinned to one CPU and ringkv-loadgen to another, over loopback, unless a cell "
        "says otherwise. `64x1` is connections x pipeline depth.",
        f"Each figure is the median of {bench.options.repeats} runs, with the systems taking "
        "turns. A pinned server is stopped (SIGSTOP) between its turns, so the flushes and "
        "compactions that one turn leaves fall in its own next turn, and in no other system's.",
        "Keys are 16 B and uniformly chosen. Values are incompressible, 10 KB is "
        f"{BLOB_BYTES:,} B, and every value read is checked.",
        "Server CPU is user and system time, and bytes written are the servers' `write_bytes`, "
        "with flushes and compactions. Syncs (cache flushes) and disk reads are the block device's "
        "counts for the whole machine; a device that needs no flush shows no syncs.",
        "A freeze is a time of over 3 ms in which a real-time thread that sleeps for 1 ms on the "
        "load's CPU did not run. Figures outside freezes leave out the requests that overlap one. "
        "Heavy disk load brings freezes on, so targets are judged with them.",
    ]


def run(site: Site) -> Report:
    options = site.options
    chosen = options.select([cell for group in GROUPS for cell in group.cells])
    if options.quick and not options.cells:
        chosen.remove(tails.CURVE)
    title = "ringkv beside Kvrocks, Valkey and RocksDB"
    report = Report(title, [], versions(options, options.systems), lead=LEAD)
    # A missing tool should end the run now, and not a quarter of an hour in.
    if uncached.FIO_CELL in chosen:
        report.versions["fio"] = tools.fio_version()
    if uncached.SCAN in chosen:
        report.versions["RocksDB"] = tools.rocksdb_version()

    bench = Bench(site, report)
    report.method = method(bench)
    for group in GROUPS:
        if cells := [cell for cell in group.cells if cell in chosen]:
            start = time.monotonic()
            group.run(bench, cells)
            progress(f"{', '.join(cells)} took {time.monotonic() - start:.0f} s")
    targets.judge(bench)
    page.fill(bench)
    return report

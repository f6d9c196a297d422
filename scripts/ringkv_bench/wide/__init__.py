"""Every operation through every interface, with its cost, so that one out of line stands out.

`streams` has gets and puts by size, keys and connections; `calls` has each operation through the
Rust clients, HTTP and the command line; `bulk` has what handles a whole table or node.
"""

from ..options import versions
from ..report import Report, progress
from ..servers import Site
from . import bulk, calls, streams
from .sheet import MEMORY, SECONDS, Sheet

CELLS = {
    "sizes": ("Gets and puts by size", streams.sizes),
    "connections": ("Gets and puts of 100 B by connections", streams.connections),
    "rust": ("Each operation through the Rust clients", calls.rust),
    "http": ("Each operation through HTTP", calls.http),
    "cli": ("Each operation through the command line", calls.cli),
    "bulk": ("Whole tables and nodes", bulk.transfers),
    "repair": ("Repair", bulk.repair),
    "tenfold": ("Uniform and Zipf keys, with the usual data and ten times as much", bulk.tenfold),
}


def run(site: Site) -> Report:
    method = [
        f"One node with one shard and `--memory {MEMORY}` is pinned to one CPU and its client to "
        "another, except for repair, where three share the machine. Every write is synced.",
        f"A case that is timed is one run of {site.options.seconds or SECONDS:g} s, so trust "
        "differences of two times and not of a fifth. Server CPU is counted until the node is "
        "quiet, so a case pays for any flush that falls in it, but short runs leave out most "
        "compaction. Client CPU includes its start-up.",
        "`4x16` is connections x pipeline depth, and `x64` is the tasks or threads that share one "
        "client. Sizes and connections are driven by ringkv-loadgen, whose least value is 16 B, "
        "and the Rust clients by ringkv-calls. The cost of opening connections is shown apart.",
        "A node refuses writes once its log's queue is full, as it may be with 64 of 1 MB in "
        "flight. The native client retries them, and over HTTP they are counted in the table.",
        "Unless a size is given, values are 100 B. A scan, lookup, batch or multi-get is of "
        f"{calls.ROWS} rows. A merge reads a row's siblings and replaces them. A set has up to 20 "
        "members.",
        "Each HTTP operation is made by Python, one at a time, so its rate is Python's. The "
        "command line starts a process and connects for each.",
        "For a load, a transfer, a flush, a compaction or a repair, an operation is a row. "
        "Imported and restored rows are read back. A start-up follows SIGKILL; p50 is its time.",
        f"The usual data and ten times as much are read and written at 4x64, with `--memory "
        f"{bulk.TENFOLD_MEMORY}`, whose cache holds the first and not the second.",
    ]
    report = Report("Every operation, through every interface", method, versions(site.options, ()))
    faults = 0
    for name in site.options.select(list(CELLS)):
        progress(f"wide: {name}")
        (title, cell), sheet = CELLS[name], Sheet(site)
        cell(sheet)
        report.tables[title], report.runs[name] = sheet.table(), sheet.rows
        faults += sheet.faults
    report.none(
        "Errors other than overload by 64 puts of 1 MB, misses, and wrong or stale values", faults
    )
    return report

"""What metrics and sampling cost: a node as it is shipped against one built without them."""

import shutil
from dataclasses import replace
from statistics import median

from .load import Load, faults
from .machine import server_and_client_cpus
from .options import BenchError, Options, build, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site

KEYS = 20_000
PAIRS = 21
SECONDS = 0.5
PERCENT_MAX = 5
# The share of reads, the connections, the requests in flight on each, and further flags. A write at
# SLOPPY_QUORUM has a task and a stopwatch, as every write to more than one replica has.
CELLS = {
    "get, 4x64": (1, 4, 64, []),
    "get, 64x1": (1, 64, 1, []),
    "put, 4x64": (0, 4, 64, []),
    "put, 64x1": (0, 64, 1, []),
    "coordinated put, 4x64": (0, 4, 64, ["--consistency=sloppy-quorum"]),
}


def unmetered(site: Site) -> Site:
    if site.options.binaries:
        raise BenchError("the metrics suite builds a second server, so it takes no --binaries")
    build("--features=ringkv/unmetered")
    shutil.copy(site.options.program("ringkv"), site.directory)
    build()
    return replace(site, options=Options(binaries=site.directory))


def run(site: Site) -> Report:
    seconds = site.options.seconds or SECONDS
    method = [
        "Two nodes of one shard take turns on one CPU, and the load is on another. One is built "
        "with the feature `unmetered`, which leaves out the timing of requests, the slowest "
        "requests and the sampling of hot keys.",
        f"Each holds {KEYS:,} values of 100 B. A cell is named by its connections and the requests "
        f"in flight on each. Its cost is the median over {PAIRS} pairs of runs of {seconds:g} s, "
        "whose order alternates. Every put is synced.",
        "A coordinated put is at SLOPPY_QUORUM, so that it takes the path of a write to several "
        "replicas with none of their work to hide the cost.",
    ]
    report = Report("The cost of metrics", method, versions(site.options, ()))
    (server_cpu, load_cpu), rows = server_and_client_cpus(), []
    with (
        Ringkv(unmetered(site), 0, server_cpu, {}) as bare,
        Ringkv(site, 1, server_cpu, {}) as shipped,
    ):
        for node in (bare, shipped):
            Load(site.options, KEYS, 100).preload([node])
        for name, (reads, connections, pipeline, flags) in CELLS.items():
            progress(f"metrics: {name}")
            load = Load(site.options, KEYS, 100, reads, connections, pipeline, load_cpu)
            costs: dict[Ringkv, list[float]] = {bare: [], shipped: []}
            errors = 0
            for pair in range(PAIRS):
                for node in (bare, shipped) if pair % 2 else (shipped, bare):
                    result = load.measure(node, seconds, *flags)
                    costs[node].append(result["server_cpu_us_per_op"])
                    errors += faults([result])
            ratio = median(b / a for a, b in zip(costs[bare], costs[shipped], strict=True))
            report.runs[name] = {"unmetered": costs[bare], "shipped": costs[shipped]}
            report.none(f"{name}: errors and wrong answers", errors)
            report.under(f"{name}: CPU for metrics", 100 * (ratio - 1), PERCENT_MAX, "%")
            rows.append([name, *(figure(median(each)) for each in costs.values())])
    report.tables["Server CPU for each operation"] = table(
        ["Cell", "unmetered µs", "shipped µs"], rows
    )
    return report

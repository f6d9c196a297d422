"""What one request costs a whole cluster, for sizing larger ones."""

from dataclasses import replace
from pathlib import Path

from .load import Load, faults
from .options import BLOB_BYTES, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site, cluster_of

KEYS = 200_000
MEMORY_MIB = 256
RATES = {"get": 12_000, "put": 3000}
SECONDS = {"get": 15, "put": 90}
COSTS = ("CPU, µs", "disk reads", "disk bytes written", "network bytes")


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def spent(nodes: list[Ringkv]) -> tuple[float, ...]:
    return (
        1e6 * sum(node.cpu_seconds() for node in nodes),
        sum(seen["disk_reads"] for seen in nodes[0].nodes()),
        sum(node.written_bytes() for node in nodes),
        loopback_bytes(),
    )


def run(site: Site) -> Report:
    keys = round(KEYS * site.options.scale)
    method = [
        f"Three nodes with `--memory {MEMORY_MIB}MiB` each hold {keys:,} values of 10 KB, so nine "
        "gets in ten miss the cache. They share the machine's CPUs and disk with the load.",
        f"Gets run open-loop at {RATES['get']:,} a second for {SECONDS['get']} s, and overwrites "
        f"at {RATES['put']:,} for {SECONDS['put']} s, both at QUORUM on uniformly chosen keys.",
        "A cost is the sum over the three nodes, until their background work has ended, divided "
        "by the requests. Network bytes are all that crossed loopback, with the client's and "
        "with TCP's headers, counted once.",
    ]
    report = Report("The cost of a request", method, versions(site.options, ()))
    load, rows = Load(site.options, keys, BLOB_BYTES, connections=1), []
    with cluster_of(3, site, {"memory": f"{MEMORY_MIB}MiB"}) as nodes:
        load.preload(nodes)
        nodes[0].ask("flush")
        nodes[0].settle(5)
        index_bytes = sum(path.stat().st_size for path in nodes[0].directory.rglob("*.sst"))
        for name, rate in RATES.items():
            progress(f"costs: {name}")
            before, seconds = spent(nodes), site.options.seconds or SECONDS[name]
            result = replace(load, reads=int(name == "get")).run(nodes, seconds, f"--rate={rate}")
            for node in nodes:
                node.settle()
            report.runs[name] = result
            report.none(f"{name}: errors and wrong answers", faults([result], "misses"))
            costs = [
                (now - was) / result["ops"] for was, now in zip(before, spent(nodes), strict=True)
            ]
            rows.append([name, *map(figure, costs)])
        disk_bytes = nodes[0].nodes()[0]["disk_bytes"]
    report.tables["For each request"] = table(["Request", *COSTS], rows)
    sizes = {
        "keys, pointers, indexes and filters": index_bytes,
        "all, after the overwrites": disk_bytes,
    }
    rows = [[name, figure(size / keys)] for name, size in sizes.items()]
    report.tables["For each copy of a row"] = table(["On disk", "bytes"], rows)
    return report

"""One node that is offered twice what it can do."""

import shutil

from . import machine, trace
from .load import Load, faults
from .options import BLOB_BYTES, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site

SECONDS = 10
KEYS = 100_000
MEMORY_MIB = 256
CELLS = {"100B": 100, "10KB": BLOB_BYTES}
COLUMNS = ["Values", "peak", "offered", "served", "refused", "unsent", "afterwards"]


def trial(site: Site, name: str, report: Report) -> list[str]:
    server_cpu, client_cpu = machine.server_and_client_cpus()
    seconds, log = site.options.seconds or SECONDS, site.directory / "trace.csv"
    load = Load(site.options, KEYS, CELLS[name], reads=0, cpu=client_cpu)
    progress(f"overload: {name}")
    with Ringkv(site, 0, server_cpu, {"shards": "1", "memory": f"{MEMORY_MIB}MiB"}) as node:
        load.run([node], seconds, "--preload")
        peak = load.run([node], seconds)["ops_per_second"]
        rate = round(2 * peak)
        over = load.run([node], seconds, f"--rate={rate}", f"--trace={log}", "--verify")
        after = load.run([node], seconds)
        memory = node.peak_resident_bytes() / (MEMORY_MIB << 20)
    shutil.rmtree(node.directory)

    report.runs[name] = {"peak": peak, "overloaded": over, "afterwards": after}
    served = over["ops_per_second"]
    report.at_least(
        f"{name}: served at twice the capacity", 100 * served / peak, 80, "% of the peak"
    )
    report.none(
        f"{name}: writes lost or of unknown outcome", over["lost_writes"] + over["unknown_writes"]
    )
    if refusals := trace.requests(log, ok=False):
        report.runs[name]["refusal_p50_ms"] = trace.percentile_ms(refusals, 50)
    recovery = 100 * after["ops_per_second"] / peak
    report.at_least(f"{name}: served straight afterwards", recovery, 80, "% of the peak")
    report.none(f"{name}: errors afterwards", faults([after]))
    report.at_most(f"{name}: peak resident memory over the budget", memory, 1.15, "x")
    rates = [over[count] / over["seconds"] for count in ("refused_writes", "unsent")]
    return [name, *map(figure, [peak, rate, served, *rates, after["ops_per_second"]])]


def run(site: Site) -> Report:
    method = [
        f"One node with one shard and `--memory {MEMORY_MIB}MiB` is pinned to one CPU, and "
        f"ringkv-loadgen to another. Every request is a synced put of one of {KEYS:,} keys.",
        f"Each run lasts {site.options.seconds or SECONDS:g} s. After one to warm up, the peak is "
        "taken closed-loop at 4x64. Twice that is then offered open-loop, every key is read back, "
        "and the peak is taken again.",
        "Once refused, the client library sends less, and itself refuses what waits for 250 ms. "
        "Requests that find 16,384 in flight wait in the generator, and may end as unsent.",
    ]
    report = Report("One node at twice its capacity", method, versions(site.options, ()))
    rows = [trial(site, name, report) for name in site.options.select(list(CELLS))]
    report.tables["Puts a second"] = table(COLUMNS, rows)
    return report

"""What TLS and tokens cost: a secure node against a plaintext one."""

import shutil
from statistics import median

from .load import Load, faults
from .machine import server_and_client_cpus
from .options import BLOB_BYTES, output_of, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, SecureRingkv, Site

KEYS = 20_000
REPEATS = 3
SECONDS = 2
SHARE_MIN = {100: 0.7, BLOB_BYTES: 0.5}
SHAPES = {"get, 4x64": (1, 4, 64), "get, 64x1": (1, 64, 1), "put, 4x64": (0, 4, 64)}


def run(site: Site) -> Report:
    seconds = site.options.seconds or SECONDS
    method = [
        "Two nodes of one shard, one with `--secure`, take turns on one CPU, and the load is on "
        "another. The load shows a client token for one table, which is checked on each request.",
        f"Each holds {KEYS:,} keys, all cached. A cell is named by its connections and the "
        f"requests in flight on each, and is the median of {REPEATS} interleaved runs of "
        f"{seconds} s. Every put is synced.",
    ]
    report = Report("TLS", method, versions(site.options, ()))
    (server_cpu, load_cpu), rows = server_and_client_cpus(), []
    for value_bytes, share_min in SHARE_MIN.items():
        with Ringkv(site, 0, server_cpu, {}) as plain, SecureRingkv(site, 1, server_cpu) as secure:
            token = site.directory / "client.token"
            create = ["token", "create", "--table=default", f"--addr={secure.address}"]
            token.write_text(output_of(secure.program, *create, *secure.credentials()))
            sides = [(plain, []), (secure, [f"--token-file={token}", secure.credentials()[1]])]
            for node, flags in sides:
                Load(site.options, KEYS, value_bytes).run([node], 1, "--preload", *flags)
            for shape, (reads, connections, pipeline) in SHAPES.items():
                name = f"{value_bytes:,} B {shape}"
                progress(f"tls: {name}")
                load = Load(site.options, KEYS, value_bytes, reads, connections, pipeline, load_cpu)
                turns = [
                    [load.measure(node, seconds, *flags) for node, flags in sides]
                    for _ in range(REPEATS)
                ]
                report.runs[name] = turns
                by_side = list(zip(*turns, strict=True))
                rates = [median(it["ops"] / it["seconds"] for it in runs) for runs in by_side]
                costs = [median(it["server_cpu_us_per_op"] for it in runs) for runs in by_side]
                report.none(f"{name}: errors and wrong answers", sum(map(faults, by_side)))
                report.at_least(f"{name}: TLS over plaintext", rates[1] / rates[0], share_min, "x")
                rows.append([name, *map(figure, [*rates, *costs])])
        for node, _ in sides:
            shutil.rmtree(node.directory)
            node.log.unlink()
    columns = ["Cell", "plaintext req/s", "TLS req/s", "plaintext node µs", "TLS node µs"]
    report.tables["Throughput"] = table(columns, rows)
    return report

"""The Python client against redis-py: ringkv on one side, and Valkey on the other."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from .machine import server_and_client_cpus
from .options import BLOB_BYTES, ROOT, TARGET, BenchError, output_of, versions
from .process import Server, pinned
from .report import Report, figure, progress, table
from .servers import VALKEY_SETTINGS, Ringkv, Site, in_words, valkey

DRIVER = Path(__file__).with_name("python_driver.py")
PEER_PACKAGES = ("redis==8.2.1", "hiredis==3.5.0")
SECONDS = 1
TASKS = 64
# An operation, its value size, and its asyncio tasks, of which none means the blocking client.
CELLS = [
    *((it, size, 0) for it in ("get", "put") for size in (100, BLOB_BYTES)),
    ("get_many", 100, 0),
    ("scan", 100, 0),
    ("get", 100, 1),
    *((it, size, TASKS) for it in ("get", "put") for size in (100, BLOB_BYTES)),
]
RATIO_MIN = {("get", 100, 0): 1, ("get", 100, TASKS): 2}


def install() -> Path:
    """An interpreter that has this tree's package, as users build it, and its peer."""
    python = TARGET / "python-bench/bin/python"
    output_of(sys.executable, "-m", "venv", python.parents[1])
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*pip, str(ROOT), *PEER_PACKAGES]).returncode != 0:
        raise BenchError("pip could not install the Python clients")
    return python


def name_of(operation: str, value_bytes: int, tasks: int) -> str:
    size = "10KB" if value_bytes == BLOB_BYTES else f"{value_bytes}B"
    return f"{operation}-{size}-{f'asyncio{tasks}' if tasks else 'blocking'}"


def run(site: Site) -> Report:
    options, seconds = site.options, site.options.seconds or SECONDS
    method = [
        "One ringkv node of one shard and Valkey take turns on one CPU, and one Python process is "
        f"on another. A cell is the median of {options.repeats} interleaved runs of {seconds} s.",
        "`asyncioN` is N tasks on asyncio's own loop, each with one call in flight. redis-py "
        "has hiredis and its default pool. Every value read is checked, and all are cached.",
        "`get_many` reads 100 keys, against `MGET`. `scan` reads a partition of 100 rows, against "
        "`HGETALL` of a hash, which has no order.",
        f"Every put is synced. Valkey has {in_words(VALKEY_SETTINGS)}.",
    ]
    progress("python: installing")
    python = install()
    clients = {"Python": output_of(python, "--version"), "peer": ", ".join(PEER_PACKAGES)}
    report = Report("Python", method, versions(options, ("valkey",)) | clients)
    (server_cpu, client_cpu), rows = server_and_client_cpus(), []

    def drive(server: Server, *words: object) -> dict[str, float]:
        # Isolated, since this directory's modules would shadow others of their names.
        command = [python, "-I", DRIVER, server.scheme, server.address, *words]
        output = output_of(*pinned(client_cpu, command), timeout_seconds=seconds + 120)
        return dict(json.loads(output))

    cells = {name_of(*cell): cell for cell in CELLS}
    with Ringkv(site, 0, server_cpu, {}) as ours, valkey(site, 2, server_cpu, {}) as theirs:
        for server in (ours, theirs):
            for value_bytes in (100, BLOB_BYTES):
                drive(server, "preload", value_bytes, 0, 0)
        for name in options.select(list(cells)):
            progress(f"python: {name}")
            turns = [
                [drive(server, *cells[name], seconds) for server in (ours, theirs)]
                for _ in range(options.repeats)
            ]
            report.runs[name] = turns
            by_side = list(zip(*turns, strict=True))
            rates = [median(it["calls"] / it["seconds"] for it in runs) for runs in by_side]
            costs = [median(it["cpu_us_per_call"] for it in runs) for runs in by_side]
            ratio = rates[0] / rates[1]
            if cells[name] in RATIO_MIN:
                report.at_least(f"{name}: over redis-py", ratio, RATIO_MIN[cells[name]], "x")
            rows.append([name, *map(figure, [*rates, ratio, *costs])])
    columns = ["ringkv calls/s", "redis-py calls/s", "Ratio", "ringkv CPU µs", "redis-py CPU µs"]
    report.tables["Throughput, and the client's CPU time for a call"] = table(
        ["Cell", *columns], rows
    )
    return report

"""One node on one core, beside Kvrocks and Valkey."""

import csv
import os
import shutil
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from . import servers
from .load import Load, Result, faults
from .machine import server_and_client_cpus
from .options import BLOB_BYTES, output_of, peer_program, versions
from .process import HOST, Server, pinned
from .report import Report, figure, progress, table
from .servers import Ringkv, Site

SECONDS = 4
RATIO_MIN = 1.5
KEYS = 100_000
CACHED_BLOB_KEYS = 20_000
RINGKV_SETTINGS = {"shards": "1", "memory": "2GiB"}
# Nothing is written while gets are timed, and one worker would sync each key of the preload alone.
KVROCKS_GET_SETTINGS = servers.KVROCKS_READ_SETTINGS | {
    "workers": "1",
    "rocksdb.write_options.sync": "no",
}
CROSS_CHECK = "valkey-benchmark"
COLUMNS = {
    "ops_per_second": "ops/s",
    "p50_us": "p50 us",
    "p99_us": "p99 us",
    "p999_us": "p99.9 us",
    "server_cpu_us_per_op": "server CPU us/op",
    "syncs_per_op": "syncs/op",
    "disk_reads_per_op": "disk reads/op",
    "loadgen_cpu_share": "loadgen's share of its CPU",
}


@dataclass(frozen=True)
class Cell:
    operation: str
    value_bytes: int
    connections: int
    pipeline: int

    @property
    def name(self) -> str:
        size = "10KB" if self.value_bytes == BLOB_BYTES else f"{self.value_bytes}B"
        return f"{self.operation}-{size}-{self.connections}x{self.pipeline}"

    @property
    def keys(self) -> int:
        return (
            CACHED_BLOB_KEYS if (self.operation, self.value_bytes) == ("get", BLOB_BYTES) else KEYS
        )

    def kvrocks_settings(self) -> dict[str, str]:
        if self.operation == "get":
            return KVROCKS_GET_SETTINGS
        return {"workers": "16" if self.value_bytes == BLOB_BYTES else "64"}


CELLS = [
    Cell(operation, value_bytes, *shape)
    for operation in ("put", "get")
    for value_bytes in (100, BLOB_BYTES)
    for shape in ((64, 1), (4, 64))
]


class Suite:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.options = site.options
        self.seconds = site.options.seconds or SECONDS
        self.server_cpu, self.client_cpu = server_and_client_cpus()
        self.runs: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))

    def server(self, system: str, cell: Cell) -> Server:
        if system == "ringkv":
            return Ringkv(self.site, 0, self.server_cpu, RINGKV_SETTINGS)
        if system == "valkey":
            return servers.valkey(self.site, self.server_cpu)
        settings = cell.kvrocks_settings()
        return servers.kvrocks(self.site, self.server_cpu, cell.value_bytes, settings)

    def load(self, cell: Cell) -> Load:
        reads = int(cell.operation == "get")
        shape = (cell.connections, cell.pipeline)
        return Load(self.options, cell.keys, cell.value_bytes, reads, *shape, self.client_cpu)

    def record(self, cell: Cell, system: str, result: Result) -> None:
        self.runs[cell.name][system].append(result)
        progress(f"{cell.name} {system}: {figure(result['ops_per_second'])} ops/s")

    def discard(self, server: Server) -> None:
        """Leaves the disk nothing to do during the next run."""
        shutil.rmtree(server.directory)
        os.sync()

    def puts(self, cells: list[Cell]) -> None:
        for cell in cells:
            for _ in range(self.options.repeats):
                for system in self.options.systems:
                    with self.server(system, cell) as server:
                        self.record(cell, system, self.load(cell).measure(server, self.seconds))
                    self.discard(server)

    def gets(self, cells: list[Cell]) -> None:
        """The cells have one value size, and so share their servers and data."""
        with ExitStack() as stack:
            running = {
                s: stack.enter_context(self.server(s, cells[0])) for s in self.options.systems
            }
            for server in running.values():
                self.load(cells[0]).preload([server])
                server.settle(0.5)
                self.load(cells[0]).run([server], 0, "--verify")
            for cell in cells:
                for _ in range(self.options.repeats):
                    for system, server in running.items():
                        self.record(cell, system, self.load(cell).measure(server, self.seconds))
                if "valkey" in running:
                    self.record(cell, CROSS_CHECK, self.cross_check(cell, running["valkey"]))
        for server in running.values():
            self.discard(server)

    def cross_check(self, cell: Cell, valkey: Server) -> Result:
        """valkey-benchmark spells its keys as loadgen does, so it reads the same values."""
        requests = round(self.median(cell, "valkey") * self.seconds)
        command = [peer_program(CROSS_CHECK), "-h", HOST, "-p", valkey.port, "-t", "get", "--csv"]
        command += ["-r", cell.keys, "-n", requests, "-c", cell.connections, "-P", cell.pipeline]
        output = output_of(
            *pinned(self.client_cpu, command), timeout_seconds=60 + 20 * self.seconds
        )
        return {"ops_per_second": float(next(csv.DictReader(output.splitlines()))["rps"])}

    def median(self, cell: Cell, system: str, column: str = "ops_per_second") -> float:
        return float(median(result[column] for result in self.runs[cell.name][system]))

    def ratio(self, cell: Cell, system: str, other: str) -> float:
        return self.median(cell, system) / self.median(cell, other)

    def fill(self, report: Report, cells: list[Cell]) -> None:
        systems = self.options.systems
        peers = [system for system in systems if system != "ringkv" and "ringkv" in systems]
        throughput, details, cross_checks = [], [], []
        for cell in cells:
            rates = [figure(self.median(cell, system)) for system in systems]
            ratios = [f"{self.ratio(cell, 'ringkv', peer):.2f}x" for peer in peers]
            throughput.append([cell.name, *rates, *ratios])
            if "kvrocks" in peers:
                ratio = self.ratio(cell, "ringkv", "kvrocks")
                report.at_least(f"{cell.name}: ringkv over Kvrocks", ratio, RATIO_MIN, "x")
            for system in systems:
                known = self.runs[cell.name][system][0]
                row = [self.median(cell, system, c) if c in known else None for c in COLUMNS]
                details.append([cell.name, system, *map(figure, row)])
            if CROSS_CHECK in self.runs[cell.name]:
                rates = [figure(self.median(cell, tool)) for tool in ("valkey", CROSS_CHECK)]
                ratio = self.ratio(cell, "valkey", CROSS_CHECK)
                cross_checks.append([cell.name, *rates, f"{ratio:.2f}x"])

        results = [run for cell in cells for s in systems for run in self.runs[cell.name][s]]
        report.none("Errors, misses, and wrong or stale values", faults(results, "misses"))
        header = ["Cell", *systems, *(f"over {peer}" for peer in peers)]
        report.tables["Operations a second"] = table(header, throughput)
        report.tables["Latency and cost"] = table(["Cell", "System", *COLUMNS.values()], details)
        if cross_checks:
            header = ["Cell", "ringkv-loadgen", CROSS_CHECK, "Ratio"]
            report.tables["Valkey, as two tools measure it"] = table(header, cross_checks)
        report.runs = dict(self.runs)


def method(suite: Suite) -> list[str]:
    return [
        "Each server is pinned to one CPU and ringkv-loadgen to another, over loopback. Every "
        "timed write is synced before it is acknowledged. `64x1` is connections x pipeline depth.",
        f"Each figure is the median of {suite.options.repeats} runs of {suite.seconds:g} s, with "
        "the systems taking turns. Runs this short leave out most compaction, so the put rates "
        "are above what can be sustained.",
        f"Keys are 16 B and uniformly chosen from {KEYS:,} ({CACHED_BLOB_KEYS:,} for 10 KB gets). "
        f"Values are incompressible, 10 KB is {BLOB_BYTES:,} B, and every value read is checked.",
        "Put runs start on an empty directory. Gets follow a preload and one read of each key.",
        f"ringkv: {servers.in_words(RINGKV_SETTINGS)}.",
        f"Kvrocks: {servers.in_words(servers.KVROCKS_SETTINGS)}; `workers` 64 for 100 B puts and "
        f"16 for 10 KB puts; for gets {servers.in_words(KVROCKS_GET_SETTINGS)}"
        f"; for 10 KB {servers.in_words(servers.KVROCKS_BLOB_SETTINGS)}.",
        f"Valkey, which keeps all its data in memory: {servers.in_words(servers.VALKEY_SETTINGS)}.",
        "Server CPU is the process's user and system time. Syncs (cache flushes) and disk reads "
        "are the block device's counts for the whole machine; a device that needs no flush shows "
        "no syncs.",
    ]


def run(site: Site) -> Report:
    suite = Suite(site)
    names = site.options.select([cell.name for cell in CELLS])
    cells = [cell for cell in CELLS if cell.name in names]
    title = "One node on one core, beside Kvrocks and Valkey"
    report = Report(title, method(suite), versions(site.options, site.options.systems))
    for (operation, _), group in groupby(cells, lambda cell: (cell.operation, cell.value_bytes)):
        (suite.puts if operation == "put" else suite.gets)(list(group))
    suite.fill(report, cells)
    return report

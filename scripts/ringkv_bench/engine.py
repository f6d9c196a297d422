"""One node with twenty times more data than memory."""

import shutil
import time

from . import machine
from .load import Load, Result, faults
from .options import BLOB_BYTES, BenchError, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site

DATA_BYTES = 10**10
MEMORY_MIB = 512
KEY_BYTES = 16
READ_SECONDS = 5
OVERWRITE_SECONDS = 300
QUIET_SECONDS = 3
# With room for compaction.
DISK_OVER_DATA = 3
FIRST_KEY = "key:000000000000"
# The value size of each cell, and its limit on disk reads per uncached get.
CELLS = {"10KB": (BLOB_BYTES, 1.2), "250B": (250, 2.2)}


class Trial:
    """All the steps for one value size."""

    def __init__(self, site: Site, name: str, report: Report) -> None:
        self.site = site
        self.options = site.options
        self.name = name
        self.report = report
        self.value_bytes, self.reads_per_get_max = CELLS[name]
        self.keys = max(1, round(DATA_BYTES * site.options.scale / self.value_bytes))
        self.read_seconds = site.options.seconds or READ_SECONDS
        self.server_cpu, self.client_cpu = machine.server_and_client_cpus()
        self.node = Ringkv(site, 0, self.server_cpu, {"shards": "1", "memory": f"{MEMORY_MIB}MiB"})
        self.peaks: dict[str, int] = {}
        self.runs: dict[str, list[Result]] = {}
        self.figures: dict[str, float] = {}

    def load(self, reads: float = 1) -> Load:
        return Load(self.options, self.keys, self.value_bytes, reads, cpu=self.client_cpu)

    def measure(self, name: str, load: Load, seconds: float, *flags: str) -> Result:
        # A seed used before would ask for the keys that its run left in the cache.
        seed = sum(map(len, self.runs.values())) + 1
        result = load.measure(self.node, seconds, f"--seed={seed}", *flags)
        self.runs.setdefault(name, []).append(result)
        progress(f"{self.name} {name}: {figure(result['ops_per_second'])} ops/s")
        return result

    def note_peak(self, step: str) -> None:
        self.peaks[step] = self.node.peak_resident_bytes()

    def fill_and_crash(self) -> None:
        progress(f"{self.name}: loading {self.keys:,} keys")
        self.figures["load, puts a second"] = self.load().preload([self.node])["ops_per_second"]
        self.note_peak("the load")
        self.node.kill()
        started = time.monotonic()
        self.node.spawn()
        self.node.wait_until(lambda: self.node.serves(f"/kv/{FIRST_KEY}"))
        seconds = time.monotonic() - started
        self.report.at_most(f"{self.name}: restart to the first read served", seconds, 5, " s")
        self.node.settle(QUIET_SECONDS)

    def disk_reads(self) -> int:
        return int(self.node.nodes()[0]["disk_reads"])

    def reads_per_get(self, name: str, *flags: str) -> float:
        self.measure(f"{name}, warming", self.load(), self.read_seconds, *flags)
        before = self.disk_reads()
        result = self.measure(name, self.load(), self.read_seconds, *flags)
        return float((self.disk_reads() - before) / result["ops"])

    def count_disk_reads(self) -> None:
        per_get = self.reads_per_get("gets")
        self.figures["disk reads per get, cache hits included"] = per_get
        uncached_share = 1 - (MEMORY_MIB << 20) / (self.keys * self.value_bytes)
        if uncached_share > 0:
            what = f"{self.name}: disk reads per uncached get"
            self.report.at_most(what, per_get / uncached_share, self.reads_per_get_max)
        absent = self.reads_per_get("absent keys", "--absent")
        self.report.at_most(f"{self.name}: disk reads per get of an absent key", absent, 0.05)

    def overwrite(self) -> None:
        seconds = self.options.seconds or max(1, OVERWRITE_SECONDS * self.options.scale)
        progress(f"{self.name}: overwriting for {seconds:g} s")
        before = self.node.written_bytes()
        result = self.measure("overwrites", self.load(reads=0), seconds)
        self.node.settle(QUIET_SECONDS)
        amplification = (self.node.written_bytes() - before) / (result["ops"] * self.value_bytes)
        live_bytes = self.keys * (KEY_BYTES + self.value_bytes)
        disk_use = machine.disk_use_bytes(self.node.directory) / live_bytes
        slowest = min(result["ops_each_second"], default=result["ops"])
        self.figures["overwrites a second"] = result["ops_per_second"]
        self.report.at_least(f"{self.name}: overwrites in the slowest second", slowest, 1)
        self.report.at_most(
            f"{self.name}: write amplification, with the log", amplification, 3, "x"
        )
        self.report.at_most(f"{self.name}: settled disk use over live data", disk_use, 1.5, "x")
        self.note_peak("the overwrites")

    def run(self) -> None:
        with self.node:
            self.fill_and_crash()
            self.count_disk_reads()
            self.note_peak("the restart and the reads")
            if self.value_bytes == BLOB_BYTES:
                self.overwrite()
            progress(f"{self.name}: compacting")
            self.node.ask("compact")
            self.measure("gets after compaction", self.load(), self.read_seconds)
            self.note_peak("a full compaction")
        shutil.rmtree(self.node.directory)
        self.conclude()

    def conclude(self) -> None:
        peak = max(self.peaks.values()) / (MEMORY_MIB << 20)
        self.report.at_most(f"{self.name}: peak resident memory over the budget", peak, 1.15, "x")
        wrong = sum(
            faults(runs) if name.startswith("absent") else faults(runs, "misses")
            for name, runs in self.runs.items()
        )
        self.report.none(f"{self.name}: errors, misses, and wrong or stale values", wrong)
        for step, peak_bytes in self.peaks.items():
            self.figures[f"peak resident MiB after {step}"] = peak_bytes / 2**20
        rows = [[name, figure(value)] for name, value in self.figures.items()]
        self.report.tables[f"{self.keys:,} values of {self.name}"] = table(["What", "Result"], rows)
        self.report.runs[self.name] = {"figures": self.figures, "runs": self.runs}


def method(site: Site) -> list[str]:
    return [
        f"One node with one shard and `--memory {MEMORY_MIB}MiB` is pinned to one CPU, and "
        f"ringkv-loadgen to another. It holds {DATA_BYTES * site.options.scale / 1e9:g} GB of "
        f"incompressible values under 16 B keys; 10 KB is {BLOB_BYTES:,} B. Keys are uniformly "
        "chosen, every write is synced and every value read is checked.",
        "The node gets SIGKILL as soon as the load ends. The restart is timed from starting the "
        "process to the first value served over HTTP.",
        "Reads start once the node's own compactions have ended; none is forced before them. Disk "
        "reads are the node's counter, over a run that follows one like it. The figure per "
        "uncached get is an upper bound: it assumes that the whole budget is caching values, "
        "and so is too high at a smaller `--scale`.",
        f"Overwrites run closed-loop at 4x64 for {OVERWRITE_SECONDS} s in a full run. Write "
        "amplification is the process's `write_bytes`, until it is quiet again, over the bytes of "
        "the values written. Disk use is then the blocks of its whole directory, over the bytes "
        "of the live keys and values.",
        "Peak memory is the highest `VmHWM` before and after the restart, through to a forced "
        "compaction and more reads at the end.",
    ]


def run(site: Site) -> Report:
    names = site.options.select(list(CELLS))
    needed = DISK_OVER_DATA * DATA_BYTES * site.options.scale
    if shutil.disk_usage(site.directory).free < needed:
        raise BenchError(f"this suite needs {needed / 1e9:g} GB of free disk; lower --scale")
    report = Report("The engine beyond memory", method(site), versions(site.options, ()))
    for name in names:
        Trial(site, name, report).run()
    return report

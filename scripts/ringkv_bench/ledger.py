"""Sorted partitions, the index, import and export, and YCSB."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

from . import machine, trace
from .load import Load, faults
from .options import BenchError, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site, cluster_of

ROW_BYTES = 250
MILLION = 1_000_000
BATCH_ROWS = 10_000
LEDGER = "--workload=ledger"
SECONDS = 5


@contextmanager
def one_node(site: Site) -> Iterator[Ringkv]:
    with Ringkv(site, 0, machine.server_and_client_cpus()[0], {"shards": "1"}) as node:
        yield node
    shutil.rmtree(node.directory)


def beside_one_node(site: Site, keys: int, value_bytes: int = ROW_BYTES) -> Load:
    return Load(site.options, keys, value_bytes, 1, 4, 16, machine.server_and_client_cpus()[1])


class Suite:
    def __init__(self, site: Site, report: Report) -> None:
        self.site, self.report = site, report
        self.seconds = site.options.seconds or SECONDS
        self.million = round(MILLION * site.options.scale)
        self.figures: dict[str, float] = {}

    def ingest(self, name: str, rate: int, seconds: float, isins: int) -> None:
        seconds = self.site.options.seconds or seconds
        load = Load(self.site.options, round(rate * seconds), ROW_BYTES, reads=0, connections=1)
        with cluster_of(3, self.site) as nodes:
            flags = [f"--rate={rate}", f"--isins={isins}", "--customers=100000", "--verify"]
            result = self.report.runs[name] = load.run(nodes, seconds, LEDGER, *flags)
        what = f"{name}, {seconds:g} s"
        self.report.at_least(what, result["ops_per_second"], 0.995 * rate, " rows/s")
        unread = result["verify"]["misses"] + result["verify"]["keys_left"]
        self.report.none(f"{what}: errors and rows not read back", faults([result]) + unread)
        for percentile in ("p50", "p99"):
            self.figures[f"{name}: {percentile} in ms"] = result[f"{percentile}_us"] / 1000

    def steady(self) -> None:
        self.ingest("indexed rows", 15_000, 120, 1000)

    def burst(self) -> None:
        self.ingest("rows without a term", 80_000, 10, 0)

    def peak(self) -> None:
        load = Load(self.site.options, 10 * MILLION, ROW_BYTES, reads=0)
        with cluster_of(3, self.site) as nodes:
            result = load.run(nodes, 2 * self.seconds, LEDGER, "--hot-isin=0.5")
        self.report.none("indexed peak: errors", faults([result]))
        self.figures["indexed peak, half on one ISIN, rows/s"] = result["ops_per_second"]

    def scan(self) -> None:
        costs = []
        for customers in (1, self.million // 60):
            flags = [LEDGER, "--isins=0", f"--customers={customers}"]
            load = beside_one_node(self.site, self.million)
            with one_node(self.site) as node:
                load.run([node], 0, "--preload", *flags)
                node.ask("flush")
                node.settle()
                load.run([node], self.seconds, *flags)
                result = load.measure(node, self.seconds, *flags)
            name = f"newest 50 of {self.million // customers:,} rows"
            self.report.none(f"{name}: errors and wrong pages", faults([result], "misses"))
            self.figures[f"{name}: scans a second"] = result["ops_per_second"]
            costs.append(result["server_cpu_us_per_op"])
        self.report.at_most(
            "the large partition's CPU per scan over the small one's", costs[0] / costs[1], 2, "x"
        )

    def post(self, node: Ringkv, key: str, rows: Iterator[dict[str, object]]) -> None:
        with closing(node.http()) as connection:
            connection.request("POST", f"/batch/{key}", json.dumps({"rows": list(rows)}))
            if (response := connection.getresponse()).status != 204:
                raise BenchError(f"a batch failed: {response.read()!r}")

    def deleted(self) -> None:
        load, scans = beside_one_node(self.site, 10_000), []
        log = self.site.directory / "trace.csv"
        with one_node(self.site) as node:
            load.preload([node])
            for start in range(0, self.million, BATCH_ROWS):
                sorts = range(start, start + BATCH_ROWS)
                self.post(node, "p", ({"sort": f"{sort:09}", "delete": True} for sort in sorts))
            node.ask("put", "p", "live", "--sort=z")
            node.settle()

            def keep_scanning() -> None:
                end = time.monotonic() + self.seconds
                while (start := time.monotonic()) < end:
                    if scanned(node, "p") != ["z"]:
                        raise BenchError("the scan did not give the one live row")
                    scans.append(time.monotonic() - start)

            calm = load.run([node], self.seconds, "--rate=10000")
            flags = ["--rate=10000", f"--trace={log}", "--freezes"]
            busy = load.run([node], self.seconds, *flags, meanwhile=keep_scanning)
        self.figures[f"a scan over {self.million:,} deleted rows, seconds"] = median(scans)
        self.figures["gets on that core without it: p99 in ms"] = calm["p99_us"] / 1000
        clear = trace.requests(log, ok=True, outside_freezes=True)
        self.figures["gets beside it: p99 outside freezes in ms"] = trace.percentile_ms(clear, 99)
        self.figures["freezes of the machine meanwhile"] = busy["freezes"]["count"]
        self.report.under(
            "gets beside a scan over deleted rows: p99", busy["p99_us"] / 1000, 2, " ms"
        )

    def lookup_ms(self, nodes: list[Ringkv], name: str, rows: int, matches: int) -> float:
        isins = f"--isins={rows // matches}"
        Load(self.site.options, rows, ROW_BYTES).run(nodes, 0, LEDGER, isins, "--preload")
        nodes[0].ask("flush")
        nodes[0].settle()
        times = []
        with closing(nodes[0].http()) as connection:
            for isin in list(range(10)) * 20:
                start = time.monotonic()
                connection.request("GET", f"/lookup/isin/isn:{isin:012}?limit=10000")
                body = connection.getresponse().read()
                times.append(time.monotonic() - start)
                if len(json.loads(body)["rows"]) != matches:
                    raise BenchError(f"a lookup did not give its {matches} rows")
        self.figures[f"lookup of {matches} among {rows:,} rows, {name}, ms"] = 1000 * median(times)
        return median(times)

    def lookup(self) -> None:
        times = []
        for rows, matches in ((10_000, 100), (self.million, 100), (10_000, 1000), (10_000, 10)):
            with one_node(self.site) as node:
                times.append(self.lookup_ms([node], "one node", rows, matches))
        self.report.at_most("a lookup in a table 100 times as large", times[1] / times[0], 2, "x")
        for count in (3, 6):
            with cluster_of(count, self.site) as nodes:
                self.lookup_ms(nodes, f"{count} nodes", 10_000, 100)

    def timed(self, node: Ringkv, *words: str | Path) -> tuple[float, float]:
        """A command's seconds, and its peak resident MiB."""
        start, command = time.monotonic(), [node.program, *words, f"--addr={node.address}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            peak = 0
            while child.poll() is None:
                with suppress(OSError, IndexError):
                    peak = int(machine.proc_field(f"/proc/{child.pid}/status", "VmHWM").split()[0])
                time.sleep(0.01)
        if child.returncode != 0:
            raise BenchError(f"ringkv {words[0]} ended with status {child.returncode}")
        return time.monotonic() - start, peak / 1024

    def transfer(self) -> None:
        csv, first, second = (self.site.directory / name for name in ("csv", "first", "second"))
        columns = ["--key=customer_id", "--sort=txn_timestamp:time,txn_id:int"]
        with Ringkv(self.site, 0, None, {}) as node:
            for name, rows in (("tenth", self.million // 10), ("whole", self.million)):
                write_csv(csv, rows)
                node.ask("table", "create", name)
                seconds, memory = self.timed(node, "import", csv, f"--table={name}", *columns)
                self.figures[f"import of {rows:,} rows: peak MiB"] = memory
            self.report.at_least(f"import of {rows:,} rows", rows / seconds, 100_000, " rows/s")
            seconds, _ = self.timed(node, "import", csv, "--index=isin", *columns)
            self.figures["import with an index, rows/s"] = rows / seconds
            seconds, memory = self.timed(node, "export", f"--output={first}")
            self.figures |= {"export, rows/s": rows / seconds, "export: peak MiB": memory}
            node.ask("table", "create", "again")
            self.timed(node, "import", first, "--table=again")
            self.timed(node, "export", "--table=again", f"--output={second}")
        shutil.rmtree(node.directory)
        exports = [lasting_rows(first), lasting_rows(second)]
        self.report.none(
            "rows that differ after export, import and export",
            len(exports[0] ^ exports[1]) + rows - len(exports[0]),
        )

    def ycsb(self) -> None:
        for name, reads in zip("abcdef", (0.5, 0.95, 1, 0.95, 0.95, 1), strict=True):
            load = replace(beside_one_node(self.site, 100_000, 1000), reads=reads)
            with one_node(self.site) as node:
                result = load.run([node], self.seconds, f"--workload=ycsb-{name}", "--preload")
            self.report.none(f"YCSB {name.upper()}: errors and wrong answers", faults([result]))
            self.figures[f"YCSB {name.upper()}, requests a second"] = result["ops_per_second"]


def scanned(node: Ringkv, key: str) -> list[str]:
    """Over HTTP, since starting a command would itself take a CPU from the node or the load."""
    sorts: list[str] = []
    with closing(node.http()) as connection:
        query = ""
        while True:
            connection.request("GET", f"/scan/{key}{query}")
            page = json.loads(connection.getresponse().read())
            sorts += [row["sort"] for row in page["rows"]]
            if page["cursor"] is None:
                return sorts
            query = f"?cursor={page['cursor']}"


def write_csv(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.write("customer_id,txn_timestamp,txn_id,scheme_id,isin,units,nav,amount,status\n")
        for row in range(rows):
            when = f"2026-04-{row % 28 + 1:02}T{row % 24:02}:{row % 60:02}:{row % 59:02}Z"
            fund = f"{row % 997},XX{row % 997:010}"
            file.write(f"C{row % 50_000:08},{when},{row},{fund},12.500,40.0000,500.00,SETTLED\n")


def lasting_rows(export: Path) -> set[int]:
    with export.open() as file:
        return {hash(re.sub(r',"timestamp":\d+', "", line)) for line in file}


CELLS: dict[str, Callable[[Suite], None]] = {
    "steady": Suite.steady,
    "burst": Suite.burst,
    "peak": Suite.peak,
    "scan": Suite.scan,
    "deleted": Suite.deleted,
    "lookup": Suite.lookup,
    "import": Suite.transfer,
    "ycsb": Suite.ycsb,
}


def run(site: Site) -> Report:
    method = [
        f"Ledger rows are {ROW_BYTES} B and incompressible. Ingest is one put a row at QUORUM, "
        "into three new nodes that share the machine's CPUs and disk with the load. The two rates "
        "are open-loop and every row is then read back; the peak is closed-loop at 4x64.",
        "Scans, deleted rows, YCSB and the one-node lookups use one shard pinned to one CPU, with "
        "the load closed-loop at 4x16 on another. The table that is scanned has a million "
        "flushed rows either way, in one partition or in many, and is cached.",
        "The deleted rows are scanned again and again over HTTP, while cached gets run open-loop "
        "at 10,000 a second. That keeps both CPUs busy, and a virtual machine with a CPU quota is "
        f"then stopped now and again. {trace.FREEZE}",
        "A lookup's time is the median over HTTP, one at a time, with its rows flushed and cached.",
        "The import is of CSV with nine columns and a sort key of a time and a number, into one "
        "node with default settings. Exports are compared without their timestamps.",
        "YCSB has 100,000 keys of 1,000 B. In F, a read and its write count as two requests.",
    ]
    report = Report(
        "Ledgers: ingest, scans, lookups and import", method, versions(site.options, ())
    )
    suite = Suite(site, report)
    for name in site.options.select(list(CELLS)):
        progress(f"ledger: {name}")
        CELLS[name](suite)
    rows = [[name, figure(value)] for name, value in suite.figures.items()]
    report.tables["Figures"] = table(["What", "Result"], rows)
    return report

"""Three nodes that find failures and make up for them: how fast, and at what cost."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from . import trace
from .load import Load, faults
from .options import BLOB_BYTES, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site, cluster_of, wait_healthy

FULL_LOAD_SECONDS = 600
TAIL_SECONDS = 15
MISSED_WRITES = 100_000
DRIFT_ROWS = 5_000_000
DRIFTED_ROWS = 100
SMALL_BYTES = 100
KEY_BYTES = 16
TAIL_ROWS = 1_000_000
TAIL_KEYS = 50_000
MEMORY_MIB = 1024
NO_HINTS = {"hint-window": "0s"}


def verdicts(nodes: list[Ringkv], health: str) -> int:
    return sum(node.log.read_text().count(f" is {health}") for node in nodes)


def total(node: Ringkv, *path: str) -> int:
    """A figure of `ringkv status`, summed over the nodes that answer."""
    return sum_of(node.nodes(), *path)


def sum_of(values: list[dict[str, Any]], *path: str) -> int:
    for name in path:
        values = [value[name] for value in values if name in value]
    return sum(map(int, map(str, values)))


def wait_for(node: Ringkv, condition: Callable[[], bool]) -> None:
    """Looks seldom, since each look starts a process."""
    node.wait_until(condition, pause_seconds=0.25)


def detect(site: Site, report: Report) -> None:
    with cluster_of(3, site) as nodes:
        for _ in range(10):
            nodes[0].freeze()
            time.sleep(1)
            nodes[0].resume()
            time.sleep(0.7)
        report.none("DOWN verdicts after ten pauses of 1 s", verdicts(nodes, "DOWN"))
        nodes[0].kill()
        killed = time.monotonic()
        wait_for(nodes[1], lambda: all(n.nodes()[0]["health"] == "DOWN" for n in nodes[1:]))
        report.at_most("a killed node is DOWN in every status", time.monotonic() - killed, 10, " s")


def full_load(site: Site, report: Report) -> None:
    seconds = site.options.seconds or FULL_LOAD_SECONDS
    with cluster_of(3, site) as nodes:
        load = Load(site.options, TAIL_KEYS, BLOB_BYTES, reads=10 / 11)
        result = load.run(nodes, seconds, "--preload", "--verify")
        report.runs["load"] = result | {"suspicions": verdicts(nodes, "SUSPECTED")}
        what = f"{seconds:g} s at full load ({figure(result['ops_per_second'])} req/s)"
        report.none(f"DOWN verdicts in {what}", verdicts(nodes, "DOWN"))
        report.none("errors and lost writes at full load", faults([result], "lost_writes"))


def catch_up(site: Site, report: Report, by_hints: bool) -> None:
    name, keys = "hints" if by_hints else "repair", round(MISSED_WRITES * site.options.scale)
    with cluster_of(3, site, {} if by_hints else NO_HINTS) as nodes:
        *others, away = nodes
        # After a crash it would repair itself whatever the hints did.
        away.stop()
        Load(site.options, keys, BLOB_BYTES).preload(others)
        returned = time.monotonic()
        away.start()

        def has_all() -> bool:
            # Hints that outrun their writer are dropped, and repair brings those rows.
            seen = away.nodes()
            brought = sum_of(seen, "hints_delivered") + sum_of(seen, "repair", "rows_sent")
            pending = sum_of(seen, "hint_bytes") + sum_of(seen, "repair_slices")
            return brought >= keys and pending == 0

        wait_for(away, has_all)
        what = f"{name}: {keys:,} missed writes of 10 KB arrive"
        report.at_most(what, time.monotonic() - returned, 30, " s")
        if by_hints:
            report.none("hints: rows left to repair", max(0, keys - total(away, "hints_delivered")))
        for node in others:
            node.kill()
        missing = 0
        with closing(away.http()) as connection:
            for key in range(keys):
                connection.request("GET", f"/kv/key:{key:012}?replica={away.address}")
                missing += len(connection.getresponse().read()) != BLOB_BYTES
        report.none(f"{name}: rows that the node then lacks", missing)


def drift(site: Site, report: Report) -> None:
    rows = round(DRIFT_ROWS * site.options.scale)
    with cluster_of(3, site, NO_HINTS) as nodes:
        *others, away = nodes

        def tally(name: str) -> int:
            return total(others[0], "repair", name)

        Load(site.options, rows, SMALL_BYTES).preload(nodes)
        away.ask("repair")
        away.settle(3)
        away.stop()
        before = {name: tally(name) for name in ("rows_sent", "bytes_sent")}
        Load(site.options, DRIFTED_ROWS, SMALL_BYTES).preload(others)
        away.start()
        wait_for(away, lambda: tally("rows_sent") > before["rows_sent"])
        away.settle(3)
        sent, traffic = (tally(name) - count for name, count in before.items())
        what = f"{DRIFTED_ROWS} rows differ among {rows:,}"
        report.under(f"{what}: rows sent", sent, 1000)
        report.at_least(f"{what}: rows sent", sent, DRIFTED_ROWS)
        share = 100 * traffic / (rows * (KEY_BYTES + SMALL_BYTES))
        report.under(f"{what}: traffic over one copy's bytes", share, 1, "%")
        started = time.monotonic()
        away.ask("repair")
        report.runs["drift"] = {"traffic_bytes": traffic, "seconds": time.monotonic() - started}
        report.none("rows sent by a second repair", tally("rows_sent") - before["rows_sent"] - sent)


class Tail:
    """The blob workload's p99, undisturbed and during each kind of healing."""

    def __init__(self, site: Site, nodes: list[Ringkv], report: Report) -> None:
        self.site, self.nodes, self.report = site, nodes, report
        self.seconds = site.options.seconds or TAIL_SECONDS
        self.load = Load(site.options, TAIL_KEYS, BLOB_BYTES, reads=10 / 11, connections=1)
        self.rows: list[list[str]] = []

    def measure(self, name: str, disturb: Callable[[float], None]) -> float:
        """`disturb` returns when the disturbance is over, and by the time that it is given."""
        log, window = self.site.directory / "trace.csv", []

        def meanwhile() -> None:
            time.sleep(1)
            window.append(time.time())
            disturb(window[0] + self.seconds)
            window.append(time.time())

        progress(f"healing: p99 {name}")
        flags = [f"--rate={self.site.options.rate}", f"--trace={log}", "--freezes"]
        result = self.load.run(self.nodes, self.seconds + 2, *flags, meanwhile=meanwhile)
        spans, freezes = [(window[0], window[1])], result["freezes"]["count"]
        during = trace.due_within(trace.requests(log, ok=True), spans)
        clear = trace.due_within(trace.requests(log, ok=True, outside_freezes=True), spans)
        p99s = [trace.percentile_ms(during, 99), trace.percentile_ms(clear, 99)]
        figures = [window[1] - window[0], trace.percentile_ms(during, 50), *p99s, freezes]
        self.rows.append([name, *map(figure, figures)])
        self.report.runs[name] = result
        self.report.none(f"{name}: errors and wrong answers", faults([result], "misses"))
        return p99s[0]

    def calm(self, end: float) -> None:
        time.sleep(max(0, end - time.time()))

    def freeze(self, end: float) -> None:
        self.nodes[2].freeze()
        self.calm(end)
        self.nodes[2].resume()

    def replay(self, end: float) -> None:
        self.nodes[2].start()
        while time.time() < end and total(self.nodes[0], "hint_bytes") > 10 << 20:
            time.sleep(1)

    def repair(self, end: float) -> None:
        while time.time() < end - 2:
            self.nodes[0].ask("repair")

    def rest(self) -> None:
        wait_healthy(self.nodes)
        for node in self.nodes:
            node.settle()

    def run(self) -> None:
        rows = max(TAIL_KEYS, round(TAIL_ROWS * self.site.options.scale))
        replace(self.load, keys=rows, value_bytes=SMALL_BYTES).preload(self.nodes)
        self.load.preload(self.nodes)
        self.rest()
        calm = self.measure("undisturbed", self.calm)
        cases = {"one frozen": self.freeze, "hint replay": self.replay, "repair": self.repair}
        for name, disturb in cases.items():
            self.rest()
            if disturb == self.replay:
                self.nodes[2].stop()
                self.load.preload(self.nodes[:2])
                self.nodes[0].settle()
            self.report.at_most(
                f"{name}: p99 over the undisturbed", self.measure(name, disturb) / calm, 2, "x"
            )
        peak = max(node.peak_resident_bytes() for node in self.nodes) / (MEMORY_MIB << 20)
        self.report.at_most("peak resident memory over the budget in those runs", peak, 1.15, "x")
        columns = ["Run", "seconds", "p50 ms", "p99 ms", "p99 ms outside freezes", "freezes"]
        self.report.tables["Latency"] = table(columns, self.rows)


def tail(site: Site, report: Report) -> None:
    with cluster_of(3, site, {"memory": f"{MEMORY_MIB}MiB"}) as nodes:
        Tail(site, nodes, report).run()


CELLS: dict[str, Callable[[Site, Report], None]] = {
    "detect": detect,
    "hints": lambda site, report: catch_up(site, report, by_hints=True),
    "repair": lambda site, report: catch_up(site, report, by_hints=False),
    "drift": drift,
    "tail": tail,
    "load": full_load,
}


def run(site: Site) -> Report:
    method = [
        "Each part has three new nodes, which share the machine's CPUs and disk with the load.",
        "Verdicts are counted in the logs. Full load is the blob workload closed-loop at 4x64.",
        "A node misses writes while it is stopped. The time runs from starting it until `status` "
        "shows nothing left to bring. The others are then killed, and every key is read from its "
        "copy alone. For repair, and for the differing rows, the nodes have `--hint-window 0s`.",
        f"The differing rows are overwrites that a stopped node missed, among rows of "
        f"{SMALL_BYTES} B. It repairs them unasked. Traffic is all its frames, both ways.",
        f"Latency is that of the blob workload, open-loop at {site.options.rate:,} req/s, for the "
        f"requests due during the disturbance. The nodes have `--memory {MEMORY_MIB}MiB` "
        f"and {TAIL_ROWS:,} rows, of which {TAIL_KEYS:,} are the blobs. The replay is of all the "
        "blobs, from the node's start on. `ringkv repair` is run again and again.",
        f"{trace.FREEZE} The last p99 leaves out the requests that overlap one.",
    ]
    report = Report("Finding failures and healing", method, versions(site.options, ()))
    for name in site.options.select(list(CELLS)):
        progress(f"healing: {name}")
        CELLS[name](site, report)
    return report

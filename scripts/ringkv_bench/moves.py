"""A cluster that grows, loses a node and shrinks: what moves, how fast, and at what cost."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import mean
from typing import Any

from . import trace
from .load import Load, faults
from .options import BLOB_BYTES, BenchError, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site, cluster_of, joining, wait_healthy

TOUR_KEYS = 30_000
TOUR_RATE = 5000
STEP_SECONDS = 54
STEPS = 7
CALM_SECONDS = 10
STREAM_BYTES = 3_000_000_000
SMALL_ROWS = 5_000_000
SMALL_BYTES = 100
# A key of the load generator, and a row's own fields.
ROW_OVERHEAD_BYTES = 16 + 37
MEMORY = {"memory": "128MiB"}


def figures_of(node: Ringkv) -> dict[str, Any]:
    return next(seen for seen in node.nodes() if seen["address"] == node.address)


def wait_released(node: Ringkv) -> None:
    node.wait_until(lambda: not any(seen.get("is_releasing") for seen in node.nodes()), 0.5)


class Tour:
    """Each step runs under the blob workload, and so does a calm spell after it."""

    def __init__(self, site: Site, report: Report, stack: ExitStack) -> None:
        self.site, self.report, self.stack = site, report, stack
        self.nodes = [stack.enter_context(Ringkv(site, 0, None, MEMORY))]
        self.started = 1
        keys = round(TOUR_KEYS * site.options.scale)
        self.load = Load(site.options, keys, BLOB_BYTES, reads=10 / 11, connections=1)
        self.moving: dict[str, trace.Window] = {}
        self.calm: dict[str, trace.Window] = {}

    def join(self, **more: str) -> None:
        node = Ringkv(self.site, self.started, None, joining(self.nodes[-1]) | MEMORY | more)
        self.nodes.append(self.stack.enter_context(node))
        self.started += 1

    def replace(self) -> None:
        dead = self.nodes.pop(1)
        dead.kill()
        self.join(replace=dead.address)

    def drain(self) -> None:
        leaver = self.nodes.pop(0)
        self.nodes[0].ask("node", "drain", leaver.address)

    def travel(self) -> None:
        steps: list[tuple[str, Callable[[], None]]] = [
            *((f"join, {count} to {count + 1} nodes", self.join) for count in range(1, 5)),
            ("kill and replace", self.replace),
            ("drain, 5 to 4", self.drain),
            ("drain, 4 to 3", self.drain),
        ]
        time.sleep(2)
        for name, step in steps:
            progress(f"moves: {name}")
            start = time.time()
            step()
            wait_released(self.nodes[0])
            end = start + STEP_SECONDS
            self.moving[name], self.calm[name] = (start, time.time()), (end - CALM_SECONDS, end)
            if time.time() > end - CALM_SECONDS:
                raise BenchError(f"{name} left no time for its calm spell")
            time.sleep(end - time.time())

    def run(self) -> None:
        self.load.preload(self.nodes)
        self.nodes[0].settle()
        log = self.site.directory / "trace.csv"
        flags = [f"--rate={TOUR_RATE}", f"--trace={log}", "--freezes", "--verify"]
        seconds = 3 + STEPS * STEP_SECONDS
        result = self.load.run(self.nodes[:1], seconds, *flags, meanwhile=self.travel)
        self.report.runs["tour"] = result
        unread = result["verify"]["misses"] + result["verify"]["keys_left"]
        self.report.none(
            f"{result['ops']:,} requests: failed, stale, wrong or missing, and writes lost",
            faults([result], "misses", "lost_writes") + unread,
        )
        requests = trace.requests(log, ok=True)
        outside_freezes = trace.requests(log, ok=True, outside_freezes=True)

        def p99s(windows: list[trace.Window]) -> tuple[float, float]:
            due, clear = (trace.due_within(it, windows) for it in (requests, outside_freezes))
            return trace.percentile_ms(due, 99), trace.percentile_ms(clear, 99)

        rows = []
        for name, during in self.moving.items():
            figures = [during[1] - during[0], *p99s([during]), *p99s([self.calm[name]])]
            rows.append([name, *map(figure, figures)])
        moving, calm = p99s(list(self.moving.values())), p99s(list(self.calm.values()))
        rows.append(["all", "", *map(figure, [*moving, *calm])])
        self.report.at_most("p99 in moves over the undisturbed", moving[0] / calm[0], 2, "x")
        columns = ["Step", "seconds", "p99 ms", "outside freezes", "calm p99 ms", "outside freezes"]
        self.report.tables["Latency"] = table(columns, rows)


def tour(site: Site, report: Report) -> None:
    with ExitStack() as stack:
        Tour(site, report, stack).run()
    for directory in site.directory.glob("node?"):
        shutil.rmtree(directory)


def join_at_full_speed(site: Site, keys: int, value_bytes: int) -> tuple[float, ...]:
    """Bytes a second, bytes over a fair share, disk use after over before, and wrong answers."""
    with cluster_of(3, site) as nodes:
        Load(site.options, keys, value_bytes).preload(nodes)
        nodes[0].ask("flush")
        nodes[0].ask("move", "throttle", "off")
        nodes[0].settle()
        before = sum(figures_of(node)["disk_bytes"] for node in nodes)
        start = time.monotonic()
        with Ringkv(site, 3, None, joining(nodes[0])) as joiner:
            seconds, streamed = time.monotonic() - start, figures_of(joiner)["streamed_bytes"]
            wait_healthy([*nodes, joiner])
            wait_released(joiner)
            for node in nodes:
                node.settle(5)
            after = sum(figures_of(node)["disk_bytes"] for node in nodes)
            result = Load(site.options, keys, value_bytes).run([joiner], 3)
        shutil.rmtree(joiner.directory)
    fair = 3 / 4 * keys * (value_bytes + ROW_OVERHEAD_BYTES)
    return streamed / seconds, streamed / fair, after / before, faults([result], "misses")


def stream(site: Site, report: Report) -> None:
    rows = []
    for value_bytes, keys in ((BLOB_BYTES, STREAM_BYTES // BLOB_BYTES), (SMALL_BYTES, SMALL_ROWS)):
        keys = round(keys * site.options.scale)
        runs = [join_at_full_speed(site, keys, value_bytes) for _ in range(2)]
        speed, share, disk, wrong = (mean(column) for column in zip(*runs, strict=True))
        name = f"{keys:,} rows of {value_bytes:,} B"
        report.none(f"{name}: wrong or missing after the join", wrong)
        report.at_most(f"{name}: moved over the fair share", max(it[1] for it in runs), 1.2, "x")
        if value_bytes == BLOB_BYTES:
            report.at_least(f"{name}: unthrottled", speed / 1e6, 200, " MB/s")
        rows.append([name, *map(figure, (speed / 1e6, share, disk))])
    columns = ["Data", "MB/s", "moved over fair share", "old nodes' disk use, after over before"]
    report.tables["A fourth node joins"] = table(columns, rows)


CELLS: dict[str, Callable[[Site, Report], None]] = {"tour": tour, "stream": stream}


def run(site: Site) -> Report:
    method = [
        "All nodes share the machine's CPUs and disk with the load.",
        f"The tour is one run of the blob workload, open-loop at {TOUR_RATE:,} req/s on "
        f"{TOUR_KEYS:,} keys at QUORUM, from a client that is given the first node alone. Every "
        "value read is checked, and every key is read back at the end. The throttle is the "
        "default, and nodes have `--memory 128MiB`, so that most gets go to the disk.",
        "A step lasts until every node has deleted what it gave up. Its calm figure is for "
        f"the last {CALM_SECONDS} s of the {STEP_SECONDS} s from its start. {trace.FREEZE}",
        "The unthrottled join has no load beside it, and is timed from the start of the process "
        "until it is ready. What it moved includes the comparison that follows the copy. A fair "
        "share is three quarters of the encoded rows. Figures are the mean of two clusters.",
    ]
    report = Report("Growing, shrinking and replacing", method, versions(site.options, ()))
    for name in site.options.select(list(CELLS)):
        progress(f"moves: {name}")
        CELLS[name](site, report)
    return report

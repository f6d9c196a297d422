"""Three nodes under the blob workload: idle, steady, and with one node killed or frozen."""

import time
from collections.abc import Callable

from .load import Load, Result, faults
from .options import BLOB_BYTES, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site, cluster_of, wait_healthy

KEYS = 50_000
STEADY_SECONDS = 60
FAULT_SECONDS = 21
IDLE_SECONDS = 10
MEDIAN_MS_MAX = 2
IDLE_PERCENT_MAX = 2
# The last requests end after the last second does, so the measured rate is a little under the
# offered one even when nothing falls behind.
RATE_SHARE_MIN = 0.995
COLUMNS = {
    "ops_per_second": "req/s",
    "p50_us": "p50 us",
    "p99_us": "p99 us",
    "p999_us": "p99.9 us",
    "max_us": "max us",
    "read_errors": "failed reads",
    "refused_writes": "refused writes",
    "unknown_writes": "unknown writes",
    "unsent": "unsent",
}


class Suite:
    def __init__(self, site: Site, nodes: list[Ringkv], report: Report) -> None:
        self.options = site.options
        self.nodes = nodes
        self.report = report
        self.fault_seconds = site.options.seconds or FAULT_SECONDS
        keys = max(1, round(KEYS * site.options.scale))
        self.load = Load(site.options, keys, BLOB_BYTES, reads=10 / 11, connections=1)
        self.rows: list[list[str]] = []

    def offer(self, name: str, seconds: float, fault: Callable[[], None] | None = None) -> Result:
        flags = [f"--rate={self.options.rate}", "--consistency=quorum", "--verify"]
        result = self.load.run(self.nodes, seconds, *flags, meanwhile=fault)
        self.report.runs[name] = result
        self.rows.append([name, *(figure(result[column]) for column in COLUMNS)])
        wrong = result["wrong_values"] + result["stale_reads"] + result["misses"]
        self.report.none(f"{name}: wrong, stale or missing values", wrong)
        verify = result["verify"]
        lost = result["lost_writes"] + verify["misses"] + verify["keys_left"]
        self.report.none(f"{name}: acknowledged writes lost or unreadable afterwards", lost)
        return result

    def idle(self) -> None:
        seconds = self.options.seconds or IDLE_SECONDS
        before = [node.cpu_seconds() for node in self.nodes]
        time.sleep(seconds)
        used = [node.cpu_seconds() - start for node, start in zip(self.nodes, before, strict=True)]
        percents = [100 * cpu / seconds for cpu in used]
        self.report.runs["idle"] = {"cpu_percent": percents}
        self.report.under("idle: CPU use of the busiest node", max(percents), IDLE_PERCENT_MAX, "%")

    def steady(self) -> None:
        result = self.offer("steady", self.options.seconds or STEADY_SECONDS)
        rate_min = self.options.rate * RATE_SHARE_MIN
        what = f"steady: served, of {self.options.rate:,} req/s offered"
        self.report.at_least(what, result["ops_per_second"], rate_min, " req/s")
        self.report.under("steady: median latency", result["p50_us"] / 1000, MEDIAN_MS_MAX, " ms")
        self.report.none("steady: errors and wrong answers", faults([result]))

    def with_fault(self, name: str, begin: Callable[[], None], end: Callable[[], None]) -> None:
        def fault() -> None:
            for step in (begin, end):
                time.sleep(self.fault_seconds / 3)
                step()

        result = self.offer(name, self.fault_seconds, fault)
        self.report.none(
            f"{name}: reads failed or unsent", result["read_errors"] + result["unsent"]
        )

    def kill(self) -> None:
        self.with_fault("kill", self.nodes[0].kill, lambda: None)
        self.nodes[0].start()

    def freeze(self) -> None:
        self.with_fault("freeze", self.nodes[1].freeze, self.nodes[1].resume)


def run(site: Site) -> Report:
    cells = {"idle": Suite.idle, "steady": Suite.steady, "kill": Suite.kill, "freeze": Suite.freeze}
    names = site.options.select(list(cells))
    report = Report("Three nodes under the blob workload", [], versions(site.options, ()))
    with cluster_of(3, site) as nodes:
        suite = Suite(site, nodes, report)
        suite.load.preload(nodes)
        for name in names:
            wait_healthy(nodes)
            for node in nodes:
                node.settle()
            progress(f"cluster: {name}")
            cells[name](suite)
    report.tables["Runs"] = table(["Run", *COLUMNS.values()], suite.rows)
    report.method = [
        "Three nodes with default settings and ringkv-loadgen share the machine's CPUs and disk.",
        f"{suite.load.keys:,} keys are preloaded with incompressible values of {BLOB_BYTES:,} B. "
        f"The load is open-loop at {site.options.rate:,} req/s, 10 reads to 1 write, on uniformly "
        "chosen keys, at QUORUM. Latency runs from when each request was due.",
        f"idle: {site.options.seconds or IDLE_SECONDS:g} s without requests, after the preload.",
        f"steady: {site.options.seconds or STEADY_SECONDS:g} s with all three nodes up.",
        f"kill: {suite.fault_seconds:g} s. A third of the way in, the first node gets SIGKILL. It "
        "stays dead until every key has been read back.",
        f"freeze: {suite.fault_seconds:g} s. The second node gets SIGSTOP a third of the way in, "
        "and SIGCONT at two thirds.",
        "Every value read is checked, and after each run every key is read back and compared with "
        "the writes that were acknowledged.",
    ]
    return report

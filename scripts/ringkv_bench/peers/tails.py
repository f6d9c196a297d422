"""Open-loop latency under the blob workload: during compaction, and as the load rises."""

import time
from functools import partial
from pathlib import Path

from ..load import Result
from ..options import BLOB_BYTES, output_of
from ..process import Server
from ..servers import RedisServer, Ringkv, in_words
from .cached import KVROCKS_MIX_SETTINGS, Workload, load_of, serving
from .turns import SHAPES, TEN_TO_ONE, Bench, Group, awake

TAIL = "tail"
CURVE = "curve"
RATE = 17_000
RATES = (5_000, 10_000, RATE, 25_000, 35_000, 50_000, 70_000, 90_000)
BLOB = Workload("blob", BLOB_BYTES, 50_000, TEN_TO_ONE, 9, KVROCKS_MIX_SETTINGS)
STEP_SECONDS = 1
COMPACTION_PERIOD_SECONDS = 3
BY_PERCENTILE = "latency-by-percentile.svg"
BY_LOAD = "latency-by-load.svg"
NAMES = {"ringkv": "ringkv", "kvrocks": "Kvrocks", "valkey": "Valkey (in memory)"}


def keep_compacting(server: Server, seconds: float) -> None:
    end = time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        if isinstance(server, Ringkv):
            server.ask("compact")
        elif isinstance(server, RedisServer):
            # It answers at once, and refuses while the last one is still running.
            reply = server.ask("COMPACT")
            if not reply.startswith(b"+OK") and b"progress" not in reply:
                raise server.failure(f"did not compact: {reply!r}")
        time.sleep(max(0, min(end, start + COMPACTION_PERIOD_SECONDS) - time.monotonic()))


class Plots:
    """Saves each run's histograms, and has ringkv-loadgen draw them together."""

    def __init__(self, bench: Bench, cell: str) -> None:
        self.bench, self.cell = bench, cell
        self.saved: list[tuple[str, Path]] = []

    def flags(self, system: str) -> list[str]:
        run = 1 + sum(name == system for name, _ in self.saved)
        directory = self.bench.site.directory / self.cell / f"{system}-{run}"
        self.saved.append((system, directory))
        return [f"--report={directory}", *self.bench.flags()]

    def draw(self, title: str, *plots: str) -> None:
        if not self.saved:
            return
        into, attachments = self.bench.site.directory / self.cell, self.bench.report.attachments
        runs = [f"{NAMES[system]}={directory}" for system, directory in self.saved]
        flags = [f"--into={into}", f"--rate={RATE}", f"--title={title}"]
        output_of(self.bench.options.program("ringkv-loadgen"), "compare", *flags, *runs)
        for plot in plots:
            attachments[f"{self.cell}/{plot}"] = (into / plot).read_bytes()
        for _, run in self.saved:
            attachments[f"{self.cell}/{run.name}.hlog"] = (run / "latency.hlog").read_bytes()


def tail(bench: Bench, chosen: dict[str, Server]) -> None:
    load, plots = load_of(bench, BLOB, SHAPES["64x1"]), Plots(bench, TAIL)
    seconds = bench.seconds(BLOB.seconds)

    def turn(system: str) -> Result:
        server, flags = chosen[system], [f"--rate={RATE}", *plots.flags(system)]
        with awake(server):
            compact = partial(keep_compacting, server, seconds)
            return load.measure(server, seconds, *flags, meanwhile=compact)

    bench.take_turns(TAIL, {it: partial(turn, it) for it in chosen if it != "valkey"})
    plots.draw("10 KB, 10 reads to 1 write, during compaction", BY_PERCENTILE)
    bench.explain(
        f"tail: runs of {seconds:g} s at {RATE:,} req/s. So that compaction is sure to run, each "
        f"store is asked for a full one every {COMPACTION_PERIOD_SECONDS} s, or when the last has "
        "ended (`ringkv compact`, `COMPACT`). The bytes written show how much each did. A "
        "peer that cannot keep up has requests time out, which are not counted as faults."
    )


def curve(bench: Bench, chosen: dict[str, Server]) -> None:
    load, plots = load_of(bench, BLOB, SHAPES["64x1"]), Plots(bench, CURVE)
    seconds, rates = min(bench.seconds(STEP_SECONDS), STEP_SECONDS), ",".join(map(str, RATES))
    for _ in range(bench.options.repeats):
        for system, server in chosen.items():
            with awake(server):
                # What the highest rate left undone is not to be charged to the lowest.
                server.settle(0.2)
                result = load.run([server], seconds, f"--rate={rates}", *plots.flags(system))
            for step in (result, *result["later_steps"]):
                bench.record(f"{CURVE}-{step['rate']}", system, step)
    plots.draw("10 KB, 10 reads to 1 write", BY_PERCENTILE, BY_LOAD)
    bench.explain(
        f"curve: each run offers {len(RATES)} rising rates for {seconds:g} s each, and no "
        "compaction is forced. Requests that an overloaded store refuses, or that are never sent, "
        "lower the rate served and are not counted as faults. The plots pool the runs."
    )


def run(bench: Bench, cells: list[str]) -> None:
    with serving(bench, BLOB, with_valkey=CURVE in cells) as chosen:
        bench.explain(
            "tail and curve are the blob workload (10 KB, 10 reads to 1 write) on "
            f"{bench.options.scaled(BLOB.keys):,} cached keys, open-loop over 64 connections, and "
            f"timed from when each request was due. Kvrocks has {in_words(BLOB.kvrocks_settings)}."
        )
        for cell in cells:
            {TAIL: tail, CURVE: curve}[cell](bench, chosen)


GROUPS = [Group([TAIL, CURVE], run)]

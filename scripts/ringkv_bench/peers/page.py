"""The tables and plots of the headline report."""

from ..report import figure, table
from .tails import CURVE, TAIL
from .tools import CROSS_CHECK
from .turns import RATE, Bench

PEERS = {"kvrocks": "Kvrocks", "valkey": "Valkey", "rocksdb": "RocksDB", "fio": "fio"}
LATENCIES = {
    "p50_us": "p50",
    "p99_us": "p99",
    "p999_us": "p99.9",
    "outside_freezes_p99_us": "p99 outside freezes",
    "outside_freezes_p999_us": "p99.9 outside freezes",
    "freezes_count": "freezes",
}
COSTS = {
    RATE: "ops/s",
    "server_cpu_us_per_op": "server CPU us",
    "syncs_per_op": "syncs",
    "disk_reads_per_op": "disk reads",
    "written_bytes_per_op": "bytes written",
    "loadgen_cpu_share": "loadgen's share of a CPU",
}


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def throughput(bench: Bench, cells: list[str]) -> str:
    cells = [cell for cell in cells if "ringkv" in bench.runs[cell] and cell != TAIL]
    peers = [peer for peer in PEERS if any(peer in bench.runs[cell] for cell in cells)]

    def beside(cell: str, peer: str) -> str:
        rate = bench.median(cell, peer)
        return f"{figure(rate)} ({times(bench.ratio(cell, 'ringkv', peer))})" if rate else ""

    rows = [
        [cell, figure(bench.median(cell, "ringkv")), *(beside(cell, peer) for peer in peers)]
        for cell in cells
    ]
    grid = table(["Cell", "ringkv", *(PEERS[peer] for peer in peers)], rows)
    lead = (
        "In brackets is ringkv's rate over the peer's. Kvrocks runs a connection's commands one "
        "at a time, so at 4x64 it has only four syncs or disk reads under way: 64x1 is the "
        "fairer comparison with it."
    )
    return f"{lead}\n\n{grid}" if rows else ""


def details(bench: Bench, cells: list[str], columns: dict[str, str]) -> str:
    rows = [
        [cell, system, *(figure(bench.median(cell, system, column)) for column in columns)]
        for cell in cells
        for system in bench.runs[cell]
        if CROSS_CHECK not in system
    ]
    return table(["Cell", "System", *columns.values()], rows) if rows else ""


def cross_checks(bench: Bench) -> str:
    rows = []
    for cell, systems in bench.runs.items():
        for peer in PEERS:
            if (other := f"{peer} by {CROSS_CHECK}") in systems:
                rates = [figure(bench.median(cell, tool)) for tool in (peer, other)]
                rows.append([cell, peer, *rates, times(bench.ratio(cell, peer, other))])
    grid = table(["Cell", "System", "ringkv-loadgen", CROSS_CHECK, "Ratio"], rows)
    return f"{CROSS_CHECK} makes one short run after the others.\n\n{grid}" if rows else ""


def plots(bench: Bench) -> str:
    names = bench.report.attachments
    images = [f"![{name}](peers/{name})" for name in names if name.endswith(".svg")]
    data = "The HdrHistogram log of each run is beside the plots, in [peers/](peers/)."
    return "\n\n".join([*images, data]) if images else ""


def fill(bench: Bench) -> None:
    steps = [cell for cell in bench.runs if cell.startswith(CURVE)]
    cells = [cell for cell in bench.runs if cell not in steps]
    sections = {
        "Operations a second": throughput(bench, cells),
        "Latency, side by side": plots(bench),
        "Latency in microseconds": details(bench, cells, LATENCIES),
        "Latency as the offered rate rises": details(bench, steps, {RATE: "served"} | LATENCIES),
        "The cost of an operation": details(bench, cells, COSTS),
        "The peers, as two tools measure them": cross_checks(bench),
    }
    bench.report.tables |= {title: text for title, text in sections.items() if text}

"""One table of cases, each with its rate and what it cost."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..load import Load, Meter, Result, faults
from ..machine import server_and_client_cpus
from ..report import figure, progress, table
from ..servers import Ringkv, SecureRingkv, Site

SECONDS = 1
QUIET_SECONDS = 0.05
MEMORY = "2GiB"
# With that memory. Puts beyond it are overload, which a node must refuse.
LOG_QUEUE_BYTES = 50 << 20
COLUMNS = {
    "ops_per_second": "ops/s",
    "p50_us": "p50 us",
    "p99_us": "p99 us",
    "server_cpu_us_per_op": "server CPU us/op",
    "server_cpu_us_per_row": "us/row",
    "server_cpu_ns_per_byte": "ns/byte",
    "client_cpu_us_per_op": "client CPU us/op",
    "syncs_per_op": "syncs/op",
    "disk_reads_per_op": "disk reads/op",
    "refused": "writes refused",
}


class Sheet:
    def __init__(self, site: Site) -> None:
        self.site, self.options = site, site.options
        self.seconds = site.options.seconds or SECONDS
        self.server_cpu, self.client_cpu = server_and_client_cpus()
        self.rows: dict[str, Result] = {}
        self.faults = 0

    @contextmanager
    def node(self, secure: bool = False, index: int = 0, memory: str = MEMORY) -> Iterator[Ringkv]:
        kind = SecureRingkv if secure else Ringkv
        with kind(self.site, index, self.server_cpu, {"shards": "1", "memory": memory}) as node:
            yield node
        node.discard()

    def add(self, name: str, meter: Meter, result: Result, size: int = 0, rows: int = 1) -> None:
        """`size` is that of each value, and `rows` how many of them an operation has."""
        client_us = meter.children_seconds() * 1e6 / result["ops"]
        for server in meter.servers:
            server.settle(QUIET_SECONDS)
        row = result | meter.per_op(result["ops"])
        cpu_us = row["server_cpu_us_per_op"]
        row["server_cpu_us_per_row"] = cpu_us / rows if rows > 1 else None
        row["server_cpu_ns_per_byte"] = 1000 * cpu_us / (size * rows) if size else None
        row["client_cpu_us_per_op"] = client_us or None
        self.rows[name] = {column: row[column] for column in COLUMNS if row.get(column) is not None}
        progress(f"{name}: {figure(row.get('ops_per_second'))} ops/s, {figure(cpu_us)} us")

    def stream(self, name: str, node: Ringkv, load: Load, *flags: str, less: float = 0) -> None:
        """`less` is the server's CPU seconds that are not the requests' doing."""
        meter = Meter([node])
        meter.cpu += less
        result = load.run([node], self.seconds, *flags, *node.credentials_if_needed())
        in_flight = load.connections * load.pipeline * load.value_bytes
        excused = result["refused_writes"] if in_flight > LOG_QUEUE_BYTES else 0
        self.faults += faults([result], "misses") - excused
        result["refused"] = result["refused_writes"] or None
        for message in result["first_errors"] + result["first_bad_reads"]:
            progress(f"{name}: {message}")
        if result["ops"] == 0:
            raise node.failure(f"served nothing of {name}: {result['first_errors']}")
        self.add(name, meter, result, load.value_bytes)

    def once(
        self, name: str, nodes: Sequence[Ringkv], ops: int, size: int, act: Callable[[], object]
    ) -> None:
        meter, start = Meter(nodes), time.monotonic()
        act()
        rate = ops / (time.monotonic() - start)
        self.add(name, meter, {"ops": ops, "ops_per_second": rate}, size)

    def table(self) -> str:
        used = [column for column in COLUMNS if any(column in row for row in self.rows.values())]
        rows = [
            [name, *(figure(row[column]) if column in row else "" for column in used)]
            for name, row in self.rows.items()
        ]
        return table(["Case", *(COLUMNS[column] for column in used)], rows)

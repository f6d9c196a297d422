"""Runs ringkv-loadgen and reads its JSON."""

import json
import resource
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .machine import disk_counts
from .options import BenchError, Options
from .process import HOST, Server, pinned
from .servers import HTTP_PORT_OFFSET

Result = dict[str, Any]


@dataclass(frozen=True)
class Load:
    options: Options
    keys: int
    value_bytes: int
    reads: float = 1
    connections: int = 4
    pipeline: int = 64
    cpu: int | None = None
    over_http: bool = False

    def run(
        self,
        servers: Sequence[Server],
        seconds: float,
        *flags: str,
        meanwhile: Callable[[], None] | None = None,
    ) -> Result:
        """Failed requests and wrong values are part of the result, not an exception."""
        target = f"{servers[0].scheme}://{','.join(server.address for server in servers)}"
        if self.over_http:
            target = f"http://{HOST}:{servers[0].port + HTTP_PORT_OFFSET}"
        command = [
            self.options.program("ringkv-loadgen"),
            f"--target={target}",
            f"--keys={self.keys}",
            f"--value-size={self.value_bytes}",
            f"--reads={self.reads}",
            f"--connections={self.connections}",
            f"--pipeline={self.pipeline}",
            f"--duration={round(seconds * 1000)}ms",
            "--json",
            *flags,
        ]
        with subprocess.Popen(pinned(self.cpu, command), stdout=subprocess.PIPE) as child:
            try:
                if meanwhile:
                    meanwhile()
                output, _ = child.communicate()
            finally:
                child.kill()
        if not output:
            raise servers[0].failure(f"made ringkv-loadgen end with status {child.returncode}")
        return dict(json.loads(output))

    def preload(self, servers: Sequence[Server], *flags: str) -> Result:
        result = replace(self, connections=4, pipeline=64).run(servers, 0, "--preload", *flags)
        return dict(result["preload"])

    def measure(
        self,
        server: Server,
        seconds: float,
        *flags: str,
        others: Sequence[Server] = (),
        meanwhile: Callable[[], None] | None = None,
    ) -> Result:
        """Runs against a server, and adds what each operation cost it and the `others` together."""
        meter = Meter([server, *others])
        result = self.run([server], seconds, *flags, meanwhile=meanwhile)
        if result["ops"] == 0:
            raise BenchError(f"{server.directory.name} served nothing: {result['first_errors']}")
        result["loadgen_cpu_share"] = meter.children_seconds() / result["seconds"]
        return result | meter.per_op(result["ops"])


class Meter:
    """What some servers and the disk spend from its creation on."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self.servers = servers
        self.disk, self.children = disk_counts(), children_cpu_seconds()
        self.cpu, self.written = self.totals()

    def totals(self) -> tuple[float, int]:
        cpu = sum(server.cpu_seconds() for server in self.servers)
        return cpu, sum(server.written_bytes() for server in self.servers)

    def children_seconds(self) -> float:
        """The CPU time of the commands that have ended."""
        return children_cpu_seconds() - self.children

    def per_op(self, ops: float) -> Result:
        (cpu, written), disk = self.totals(), disk_counts()
        spent = {
            "server_cpu_us_per_op": (cpu - self.cpu) * 1e6,
            "written_bytes_per_op": written - self.written,
        }
        if self.disk and disk:
            spent["syncs_per_op"] = disk.flushes - self.disk.flushes
            spent["disk_reads_per_op"] = disk.reads - self.disk.reads
        return {name: total / ops for name, total in spent.items()}


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def faults(results: Sequence[Result], *also: str) -> int:
    """How many requests failed or gave a wrong answer, plus the counts named by `also`."""
    names = ("errors", "wrong_values", "stale_reads", *also)
    return sum(result[name] for result in results for name in names)

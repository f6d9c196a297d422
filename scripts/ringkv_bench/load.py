"""Runs ringkv-loadgen and reads its JSON."""

import json
import resource
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .machine import disk_counts
from .options import BenchError, Options
from .process import Server, pinned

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

    def run(
        self,
        servers: Sequence[Server],
        seconds: float,
        *flags: str,
        meanwhile: Callable[[], None] | None = None,
    ) -> Result:
        """Failed requests and wrong values are part of the result, not an exception."""
        target = f"{servers[0].scheme}://{','.join(server.address for server in servers)}"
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

    def preload(self, servers: Sequence[Server]) -> Result:
        result = replace(self, connections=4, pipeline=64).run(servers, 0, "--preload")
        return dict(result["preload"])

    def measure(self, server: Server, seconds: float, *flags: str) -> Result:
        """Runs against one server, and adds what each operation cost."""
        disk, server_cpu, own_cpu = disk_counts(), server.cpu_seconds(), children_cpu_seconds()
        result = self.run([server], seconds, *flags)
        ops, disk_after = result["ops"], disk_counts()
        if ops == 0:
            raise BenchError(f"{server.directory.name} served nothing: {result['first_errors']}")
        result["server_cpu_us_per_op"] = (server.cpu_seconds() - server_cpu) * 1e6 / ops
        result["loadgen_cpu_share"] = (children_cpu_seconds() - own_cpu) / result["seconds"]
        if disk and disk_after:
            result["syncs_per_op"] = (disk_after.flushes - disk.flushes) / ops
            result["disk_reads_per_op"] = (disk_after.reads - disk.reads) / ops
        return result


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def faults(results: Sequence[Result], *also: str) -> int:
    """How many requests failed or gave a wrong answer, plus the counts named by `also`."""
    names = ("errors", "wrong_values", "stale_reads", *also)
    return sum(result[name] for result in results for name in names)

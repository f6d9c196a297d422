"""Other people's measuring programs: valkey-benchmark, fio and RocksDB's db_bench."""

import csv
import json
import math
import re
from functools import partial
from pathlib import Path

from ..load import Load, Meter, Result
from ..options import BenchError, output_of, peer_program, system_program
from ..process import HOST, Server, pinned
from ..servers import in_words
from .turns import RATE, Bench, Turn

CROSS_CHECK = "valkey-benchmark"
CROSS_CHECK_SECONDS = 1.5
TOOL_SECONDS_MAX = 600
FIO_SETTINGS = {"rw": "randread", "bs": "4k", "ioengine": "io_uring", "iodepth": "256"}
ROCKSDB_TABLE_SETTINGS = {"block_size": "16384", "compression_type": "none"}
ROCKSDB_SEEK_SETTINGS = {"seek_nexts": "50", "use_direct_reads": "1"}
# The second has as many seeks in flight as ringkv has scans.
ROCKSDB_THREADS = {"rocksdb": 8, "rocksdb, 64 threads": 64}

fio_program = partial(system_program, "fio", "fio")
db_bench_program = partial(system_program, "db_bench", "rocksdb-tools")


def fio_version() -> str:
    return output_of(fio_program(), "--version")


def rocksdb_version() -> str:
    return output_of(db_bench_program(), "--version")


def run_on(cpu: int | None, program: Path, settings: dict[str, object]) -> str:
    command = [program, *(f"--{name}={value}" for name, value in settings.items())]
    return output_of(*pinned(cpu, command), timeout_seconds=TOOL_SECONDS_MAX)


def own_costs(meter: Meter, ops: int) -> Result:
    """These tools are client and server in one."""
    costs = meter.per_op(ops) | {"server_cpu_us_per_op": meter.children_seconds() * 1e6 / ops}
    del costs["written_bytes_per_op"]
    return costs


def cross_check(bench: Bench, cell: str, system: str, peer: Server, load: Load) -> None:
    """valkey-benchmark spells its keys as loadgen does, so it reads the same values."""
    if bench.options.quick:
        return
    seconds = bench.seconds(CROSS_CHECK_SECONDS)
    requests = math.ceil((bench.median(cell, system) or 0) * seconds)
    command = [peer_program(CROSS_CHECK), "-h", HOST, "-p", peer.port, "--csv", "-n", requests]
    command += ["-t", "get" if load.reads else "set", "-r", load.keys, "-d", load.value_bytes]
    command += ["-c", load.connections, "-P", load.pipeline]
    output = output_of(*pinned(bench.client_cpu, command), timeout_seconds=TOOL_SECONDS_MAX)
    rate = float(next(csv.DictReader(output.splitlines()))["rps"])
    bench.record(cell, f"{system} by {CROSS_CHECK}", {RATE: rate})


def fio(bench: Bench, file_bytes: int, seconds: float) -> Turn:
    """Random reads of a file that is written now."""
    # fio takes a colon for the end of one file's name.
    path = str(bench.site.directory / "fio").replace(":", r"\:")
    file = {"name": "fio", "filename": path, "size": max(file_bytes, 1 << 20), "direct": 1}
    run_on(None, fio_program(), file | {"rw": "write", "bs": "1M", "refill_buffers": 1})
    timed = {"time_based": 1, "runtime": f"{round(seconds * 1000)}ms", "norandommap": 1}
    bench.explain(
        "fio reads a file as large as the 100 B values, directly, on the server's CPU, with "
        f"{in_words(FIO_SETTINGS)}."
    )

    def turn() -> Result:
        meter, settings = Meter([]), {"output-format": "json", **file, **timed, **FIO_SETTINGS}
        read = json.loads(run_on(bench.server_cpu, fio_program(), settings))["jobs"][0]["read"]
        nanos = read["clat_ns"]["percentile"]
        percents = {"p50_us": 50, "p99_us": 99, "p999_us": 99.9}
        latencies = {name: nanos[f"{percent:f}"] / 1000 for name, percent in percents.items()}
        return {RATE: read["iops"]} | latencies | own_costs(meter, read["total_ios"])

    return turn


def rocksdb_seeks(
    bench: Bench, rows: int, row_bytes: int, cache_bytes: int, seconds: float
) -> dict[str, Turn]:
    """Seeks in a database that is written now."""
    table = {"db": bench.site.directory / "rocksdb", "num": rows, "value_size": row_bytes}
    table |= {"key_size": 16, "compression_ratio": 1, **ROCKSDB_TABLE_SETTINGS}
    fill = {"benchmarks": "fillseq,flush,compact", "disable_wal": 1}
    run_on(None, db_bench_program(), table | fill)
    seek = {"benchmarks": "seekrandom", "use_existing_db": 1, "cache_size": cache_bytes}
    seek |= {"duration": math.ceil(seconds), "histogram": 1, **ROCKSDB_SEEK_SETTINGS}
    bench.explain(
        "RocksDB is `db_bench seekrandom` on the server's CPU, over as many rows, fully compacted, "
        f"with a cache of {cache_bytes >> 20} MiB and "
        f"{in_words(ROCKSDB_TABLE_SETTINGS | ROCKSDB_SEEK_SETTINGS)}. It has 8 threads unless a "
        "row says otherwise. It is a library, so it has "
        "no network to pay for, and it reads forwards, which is its faster direction."
    )

    def turn(threads: int) -> Result:
        meter, seed = Meter([]), {"seed": 1000 * next(bench.seeds), "threads": threads}
        output = run_on(bench.server_cpu, db_bench_program(), table | seek | seed)
        pattern = r"(\d+) ops/sec .* (\d+) operations.*P50: (\S+) .*P99: (\S+) P99\.9: (\S+)"
        if not (found := re.search(pattern, output, re.DOTALL)):
            raise BenchError(f"db_bench printed no figures that are understood:\n{output}")
        rate, ops, p50, p99, p999 = map(float, found.groups())
        latencies = {"p50_us": p50, "p99_us": p99, "p999_us": p999}
        return {RATE: rate} | latencies | own_costs(meter, round(ops))

    return {name: partial(turn, threads) for name, threads in ROCKSDB_THREADS.items()}

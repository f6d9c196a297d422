"""Real files, stored over HTTP and read back after one node is killed, and after all are."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path
from urllib.parse import quote

from .options import BenchError, versions
from .report import Report, figure, progress, table
from .servers import Ringkv, Site, cluster_of, wait_healthy

FILE_BYTES_MAX = 4 << 20
FAILURES_SHOWN_MAX = 5


def regular_files(top: Path) -> Iterator[Path]:
    for directory, _, names in os.walk(top):
        for path in (Path(directory, name) for name in names):
            if not path.is_symlink() and path.is_file() and path.stat().st_size <= FILE_BYTES_MAX:
                yield path


def failures(method: str, nodes: list[Ringkv], top: Path, paths: list[Path]) -> int:
    """Stores or reads back every file, through each of `nodes` in turn."""
    count = 0
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(node.http())) for node in nodes]
        for path, connection in zip(paths, cycle(connections)):
            key = quote(os.fsencode(path.relative_to(top)), safe="")
            contents = path.read_bytes()
            connection.request(method, f"/kv/{key}", contents if method == "PUT" else None)
            response = connection.getresponse()
            answer = (response.status, response.read())
            if answer != ((204, b"") if method == "PUT" else (200, contents)):
                count += 1
                if count <= FAILURES_SHOWN_MAX:
                    progress(f"{method} {key}: {answer[0]} {answer[1][:200]!r}")
    return count


def run(site: Site) -> Report:
    top = site.options.files
    paths = sorted(regular_files(top))
    if not paths:
        raise BenchError(f"{top} holds no regular file of up to 4 MiB; name another with --files")
    sizes = [path.stat().st_size for path in paths]
    method = [
        f"Every regular file of up to 4 MiB under {top}: {len(paths):,} files, {sum(sizes):,} "
        f"bytes in all, from {min(sizes):,} to {max(sizes):,} bytes each. The key is the file's "
        "relative path.",
        "Three nodes with default settings. Requests go over HTTP at QUORUM, one at a time, to "
        "each live node in turn. What is read back is compared with the file byte for byte.",
        "Nodes are killed with SIGKILL: the first straight after the last write, and the other "
        "two after the first reading.",
    ]
    report = Report("Real files through crashes", method, versions(site.options, ()))
    rows = []

    def step(name: str, method: str, nodes: list[Ringkv]) -> None:
        progress(f"files: {name}")
        started = time.monotonic()
        failed = failures(method, nodes, top, paths)
        seconds = time.monotonic() - started
        report.none(f"{name}: files that failed or differed", failed)
        report.runs[name] = {"files": len(paths), "failed": failed, "seconds": seconds}
        rows.append([name, f"{len(paths) - failed:,}", figure(seconds)])

    with cluster_of(3, site) as nodes:
        step("Store", "PUT", nodes)
        nodes[0].kill()
        step("Read with one node killed", "GET", nodes[1:])
        for node in nodes:
            node.kill()
        for node in nodes:
            node.spawn()
        for node in nodes:
            node.wait_until(node.is_ready)
        wait_healthy(nodes)
        step("Read after all were killed and restarted", "GET", nodes)
    report.tables["Steps"] = table(["Step", "Files right", "Seconds"], rows)
    return report

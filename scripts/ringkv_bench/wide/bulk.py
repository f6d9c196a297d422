"""Whole tables and nodes: transfers, backups, start-up, repair, and ten times the data."""

import shutil
import time
from dataclasses import replace
from functools import partial

from ..load import Load, Meter, faults
from ..options import BLOB_BYTES, size_name
from ..servers import Ringkv, cluster_of, wait_healthy
from .sheet import Sheet

ROWS = {100: 500_000, BLOB_BYTES: 20_000, 1 << 20: 200}
USUAL_ROWS = 500_000
# The usual data fits in its cache, and ten times as much does not.
TENFOLD_MEMORY = "512MiB"


def load_of(sheet: Sheet, rows: int, size: int) -> Load:
    return Load(sheet.options, sheet.options.scaled(rows), size, 1, 4, 16, sheet.client_cpu)


def fill(sheet: Sheet, name: str, node: Ringkv, load: Load) -> None:
    preload = partial(load.run, [node], 0, "--preload", *node.credentials_if_needed())
    sheet.once(name, [node], load.keys, load.value_bytes, preload)


def restart(sheet: Sheet, name: str, node: Ringkv) -> None:
    """After SIGKILL, from the new process's start until it is ready."""
    node.kill()
    node.spawn()
    meter, start = Meter([node]), time.monotonic()
    meter.cpu = 0
    node.wait_until(node.is_ready)
    sheet.add(name, meter, {"ops": 1, "p50_us": 1e6 * (time.monotonic() - start)})


def transfer(sheet: Sheet, size: int, secure: bool) -> None:
    load, label = load_of(sheet, ROWS[size], size), f"{size_name(size)}{' TLS' * secure}"
    lines, backup = sheet.site.directory / "rows.jsonl", sheet.site.directory / "backup"

    def command(node: Ringkv, *words: str) -> None:
        sheet.once(f"{label} {words[0]}", [node], load.keys, size, partial(node.ask, *words))

    def read_back(node: Ringkv) -> None:
        result = load.run([node], 0, "--verify", *node.credentials_if_needed())
        sheet.faults += faults([result["verify"]], "misses", "keys_left")

    with sheet.node(secure) as node:
        fill(sheet, f"{label} load", node, load)
        if not secure:
            restart(sheet, f"{label} start-up, with a log to replay", node)
            command(node, "flush")
            command(node, "compact")
            restart(sheet, f"{label} start-up, flushed", node)
        command(node, "export", f"--output={lines}")
        command(node, "backup", str(backup))
    for words in (("import", str(lines)), ("restore", str(backup))):
        with sheet.node(secure) as node:
            command(node, *words)
            read_back(node)
    lines.unlink()
    shutil.rmtree(backup)


def transfers(sheet: Sheet) -> None:
    for size in ROWS:
        transfer(sheet, size, secure=False)
    transfer(sheet, BLOB_BYTES, secure=True)


def repair(sheet: Sheet) -> None:
    for size in (100, BLOB_BYTES):
        load, label = replace(load_of(sheet, ROWS[size], size), cpu=None), size_name(size)
        with cluster_of(3, sheet.site, {"hint-window": "0s"}) as nodes:
            load.preload(nodes, "--consistency=all")
            for node in nodes:
                node.settle(0.2)
            ask = partial(nodes[0].ask, "repair")
            sheet.once(f"{label} repair, all alike", nodes, load.keys, size, ask)

            nodes[2].stop()
            load.preload(nodes[:2])
            nodes[0].settle(0.2)
            # A node that has been away starts to repair by itself, so its return is counted too.
            nodes[2].spawn()

            def rejoin_and_repair(nodes: list[Ringkv] = nodes) -> None:
                nodes[2].wait_until(nodes[2].is_ready)
                wait_healthy(nodes)
                nodes[0].ask("repair")

            name = f"{label} return and repair, one copy stale"
            sheet.once(name, nodes, load.keys, size, rejoin_and_repair)


def tenfold(sheet: Sheet) -> None:
    for rows in (USUAL_ROWS, 10 * USUAL_ROWS):
        load = replace(load_of(sheet, rows, 100), pipeline=64)
        label = f"{load.keys:,} rows of 100B"
        with sheet.node(memory=TENFOLD_MEMORY) as node:
            fill(sheet, f"{label}: load", node, load)
            restart(sheet, f"{label}: start-up", node)
            node.settle(0.3)
            for operation, reads in (("get", 1), ("put", 0)):
                for distribution in ("uniform", "zipf"):
                    flag, timed = f"--distribution={distribution}", replace(load, reads=reads)
                    if reads:
                        timed.run([node], 2 * sheet.seconds, flag, "--seed=1")
                    sheet.stream(f"{label}: {operation} {distribution}", node, timed, flag)
            backup = sheet.site.directory / "backup"
            ask = partial(node.ask, "backup", str(backup))
            sheet.once(f"{label}: backup", [node], load.keys, 100, ask)
            shutil.rmtree(backup)

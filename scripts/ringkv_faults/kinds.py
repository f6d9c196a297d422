"""Writes to a table of every kind through the command line, and what each must then hold."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from .lab import Lab
from .scenarios import REFUSED, require

DONE, NOT_FOUND, UNKNOWN = 0, 1, 4
TABLES = {"counts": "counter", "sets": "set", "carts": "siblings", "rows": "lww"}
WRITES_PER_KEY = 20
PAUSE_SECONDS = 0.05

# For each table and key: the numbers of the writes that were done, and of those that may have been.
Record = dict[tuple[str, str], tuple[set[int], set[int]]]


def write(table: str, key: str, number: int) -> list[str]:
    """Each increment has its own two bits, so the sum says which were counted, and how often."""
    return {
        "counts": ["incr", key, str(4**number)],
        "sets": ["set", "add", key, str(number)],
        "carts": ["put", key, str(number)],
        "rows": ["put", f"{key}/{number}", str(number), f"--index=group={key}"],
    }[table]


def read(lab: Lab, table: str, key: str) -> list[int]:
    words = ["lookup", "group", key] if table == "rows" else ["get", key]
    got = lab.ringkv(*words, f"--table={table}", "--json")
    require(got.returncode in (DONE, NOT_FOUND), f"{table}/{key} can be read: {got.stderr!r}")
    rows = [json.loads(line) for line in got.stdout.splitlines()]
    values = [part["value"] for row in rows for part in row.get("siblings", [row])]
    if table == "counts":
        total = sum(map(int, values))
        return [n for n in range(WRITES_PER_KEY) for _ in range(total >> 2 * n & 3)]
    if table == "sets":
        values = [member for value in values for member in json.loads(value)]
    return [int(value) for value in values]


class Kinds:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.record: Record = defaultdict(lambda: (set(), set()))
        for table, conflicts in TABLES.items():
            made = lab.ringkv("table", "create", table, f"--conflicts={conflicts}")
            require(made.returncode == DONE, f"table {table} is created: {made.stderr!r}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(self.write_until, over)
            try:
                yield
            finally:
                over.set()
            work.result()

    def write_until(self, over: threading.Event) -> None:
        for turn in count():
            key, number = f"k{turn // WRITES_PER_KEY}", turn % WRITES_PER_KEY
            for table in TABLES:
                if over.wait(PAUSE_SECONDS):
                    return
                end = self.lab.ringkv(*write(table, key, number), f"--table={table}")
                require(end.returncode in (DONE, REFUSED, UNKNOWN), f"it ends so: {end.stderr!r}")
                done, possible = self.record[table, key]
                if end.returncode == DONE:
                    done.add(number)
                if end.returncode != REFUSED:
                    possible.add(number)

    def check(self) -> str:
        for (table, key), (done, possible) in self.record.items():
            held = read(self.lab, table, key)
            require(
                done <= set(held) <= possible and len(held) == len(set(held)),
                f"{table}/{key}, with {held}, holds {done} once each and no more than {possible}",
            )
        total = sum(len(done) for done, _ in self.record.values())
        return f"all {total} acknowledged writes to counters, sets, siblings and indexes are there"

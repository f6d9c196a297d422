"""One timed run of the `python` suite, in the interpreter that has both clients.

Arguments: SCHEME ADDRESS OPERATION VALUE_BYTES TASKS SECONDS. It prints its figures as JSON.
"""

import asyncio
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import redis
import redis.asyncio

import ringkv

KEYS = 2000
GROUP_ROWS = 100
WARM_UP_SECONDS = 0.1


@dataclass(frozen=True)
class Work:
    """A call on a key's number, and a test of its result, or of what that gives when awaited."""

    call: Callable[[int], Any]
    is_right: Callable[[int, Any], bool]


class Data:
    def __init__(self, value_bytes: int) -> None:
        draw = random.Random(value_bytes)
        self.keys = [b"%d/%06d" % (value_bytes, number) for number in range(KEYS)]
        self.values = [draw.randbytes(value_bytes) for _ in self.keys]
        self.partition = b"%d/partition" % value_bytes
        self.rows = dict(zip(self.keys[:GROUP_ROWS], self.values, strict=False))


def group(items: list[bytes], number: int) -> list[bytes]:
    first = number % (KEYS - GROUP_ROWS)
    return items[first : first + GROUP_ROWS]


def on_ringkv(address: str, is_async: bool, data: Data) -> dict[str, Work]:
    client: Any = ringkv.AsyncClient(address) if is_async else ringkv.Client(address)
    keys, values, value_of = data.keys, data.values, attrgetter("value")
    return {
        "get": Work(lambda n: client.get(keys[n]), lambda n, row: row.value == values[n]),
        "put": Work(lambda n: client.put(keys[n], values[n]), lambda _, done: bool(done)),
        "get_many": Work(
            lambda n: client.get_many(group(keys, n)),
            lambda n, rows: list(map(value_of, rows)) == group(values, n),
        ),
        "scan": Work(
            lambda _: client.scan(data.partition),
            lambda _, rows: {row.sort: row.value for row in rows} == data.rows,
        ),
        "fill": Work(
            lambda _: client.batch(data.partition, data.rows.items()), lambda _, done: bool(done)
        ),
    }


def on_redis(address: str, is_async: bool, data: Data) -> dict[str, Work]:
    if not redis.utils.HIREDIS_AVAILABLE:
        sys.exit("redis-py is not using hiredis")
    client = (redis.asyncio if is_async else redis).from_url(f"redis://{address}")
    keys, values = data.keys, data.values
    return {
        "get": Work(lambda n: client.get(keys[n]), lambda n, value: value == values[n]),
        "put": Work(lambda n: client.set(keys[n], values[n]), lambda _, done: bool(done)),
        "get_many": Work(
            lambda n: client.mget(group(keys, n)), lambda n, found: found == group(values, n)
        ),
        "scan": Work(lambda _: client.hgetall(data.partition), lambda _, rows: rows == data.rows),
        "fill": Work(
            lambda _: client.hset(data.partition, mapping=data.rows), lambda _, done: bool(done)
        ),
    }


async def perform(work: Work, tasks: int, numbers: Iterator[int]) -> None:
    async def task() -> None:
        for number in numbers:
            result = work.call(number)
            if not work.is_right(number, await result if tasks else result):
                raise AssertionError(f"the answer for key {number} is wrong")

    await asyncio.gather(*(task() for _ in range(tasks or 1)))


async def measure(work: Work, tasks: int, seconds: float) -> dict[str, float]:
    calls, start, cpu = itertools.count(), time.perf_counter(), time.process_time()
    ticks = itertools.takewhile(lambda now: now < start + seconds, iter(time.perf_counter, None))
    await perform(work, tasks, (next(calls) % KEYS for _ in ticks))
    took, cpu, count = time.perf_counter() - start, time.process_time() - cpu, next(calls)
    return {"calls": count, "seconds": took, "cpu_us_per_call": cpu / count * 1e6}


async def main() -> dict[str, float]:
    scheme, address, operation, value_bytes, tasks, seconds = sys.argv[1:]
    side, data = {"ringkv": on_ringkv, "redis": on_redis}[scheme], Data(int(value_bytes))
    if operation == "preload":
        works = side(address, True, data)
        await perform(works["put"], 16, iter(range(KEYS)))
        await perform(works["fill"], 1, iter([0]))
        return {}
    work = side(address, int(tasks) > 0, data)[operation]
    await measure(work, int(tasks), WARM_UP_SECONDS)
    return await measure(work, int(tasks), float(seconds))


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main())))

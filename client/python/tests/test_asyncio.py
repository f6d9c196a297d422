"""The asyncio client among tasks, loops and forks."""

import asyncio
import functools
import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

import ringkv
from cluster import PATIENCE_SECONDS, eventually
from forks import forked


def on_a_loop(test):
    """Also fails on an exception in a callback, which a loop would only log."""

    @functools.wraps(test)
    def run(**fixtures):
        logged = []
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda _, context: logged.append(context))
            runner.run(test(**fixtures))
        assert not logged

    return run


def new_client(addr):
    return ringkv.AsyncClient(addr, timeout=PATIENCE_SECONDS)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


async def round_trips(client, key):
    async def one(key):
        await client.put(key, key)
        assert (await client.get(key)).value == key

    await asyncio.gather(*(one(key + bytes([number])) for number in range(20)))


def test_both_clients_take_the_same_arguments():
    def arguments(kind):
        public = [name for name in dir(kind) if not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert arguments(ringkv.Client) == arguments(ringkv.AsyncClient)


@on_a_loop
async def test_more_calls_than_the_client_holds_wait_their_turn(lone):
    async with new_client(lone.address) as client:
        await client.put("7", "v")
        rows = await asyncio.gather(*(client.get(str(number % 10)) for number in range(10_000)))
    assert [bool(row) for row in rows] == [number % 10 == 7 for number in range(10_000)]


@on_a_loop
async def test_a_call_that_waits_for_room_keeps_its_own_timeout(lone):
    client = new_client(lone.address)
    await client.put("k", "v")
    with lone.frozen():
        crowd = asyncio.create_task(client.get_many(["k"] * 9000))
        await until(lone.has_unread_request)
        with pytest.raises(ringkv.RefusedError, match="before the request could leave"):
            await client.put("k", "w", timeout=0.05)
    assert {row.value for row in await crowd} == {b"v"}


@on_a_loop
async def test_cancelling_calls_in_flight_harms_no_other(lone):
    client, keys = new_client(lone.address), [bytes([number]) for number in range(64)]
    await asyncio.gather(*(client.put(key, key) for key in keys))
    with lone.frozen():
        tasks = [asyncio.create_task(client.get(key)) for key in keys]
        await until(lone.has_unread_request)
        for task in tasks[::2]:
            task.cancel()
    assert [row.value for row in await asyncio.gather(*tasks[1::2])] == keys[1::2]
    assert all(task.cancelled() for task in tasks[::2])
    await round_trips(client, b"after")


@on_a_loop
async def test_a_call_cancelled_before_it_leaves_is_never_sent(addr, key):
    client = new_client(addr)
    await client.put(key, "kept")
    task = asyncio.create_task(client.put(key, "cancelled"))
    asyncio.get_running_loop().call_soon(task.cancel)
    with pytest.raises(asyncio.CancelledError):
        await task
    await round_trips(client, key)
    assert (await client.get(key, consistency="all")).value == b"kept"


@on_a_loop
async def test_close_lets_calls_end_and_then_disconnects(lone):
    client = new_client(lone.address)
    await client.put("k", "v")
    with lone.frozen():
        task = asyncio.create_task(client.get("k"))
        await until(lone.has_unread_request)
        await client.close()
    assert (await task).value == b"v"
    await until(lambda: not lone.sockets())


@on_a_loop
async def test_a_forgotten_client_disconnects(lone):
    await new_client(lone.address).put("k", "v")
    await until(lambda: not lone.sockets())


def test_one_client_serves_loops_on_many_threads(addr, key):
    client = new_client(addr)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: asyncio.run(round_trips(client, key + bytes([n]))), range(8)))


def test_a_child_runs_its_own_loop_and_leaves_the_parents_alone(addr, key):
    client = new_client(addr)
    with asyncio.Runner() as runner:
        runner.run(round_trips(client, key))

        def child():
            with pytest.raises(RuntimeError, match="inherited through a fork"):
                runner.run(client.get(key))
            asyncio.run(round_trips(client, key + b"child"))
            asyncio.run(client.close())
            gc.collect()

        with forked(child):
            pass
        runner.run(round_trips(client, key))


def test_a_client_can_be_closed_after_its_loop(lone):
    client, loop = new_client(lone.address), asyncio.new_event_loop()

    async def leave_a_call_open():
        await client.put("k", "v")
        call = asyncio.ensure_future(client.get("k"))
        await asyncio.sleep(0)
        return call

    call = loop.run_until_complete(leave_a_call_open())
    loop.close()
    assert not call.done() and lone.sockets()
    asyncio.run(client.close())
    asyncio.run(until(lambda: not lone.sockets()))

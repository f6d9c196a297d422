"""The blocking client among threads, signals and forks."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import ringkv
from cluster import PATIENCE_SECONDS, eventually
from forks import forked


def connect(addr):
    return ringkv.connect(addr, timeout=PATIENCE_SECONDS)


def round_trips(client, key, count=20):
    for number in range(count):
        value = key + b"%d" % number
        client.put(key, value)
        assert client.get(key).value == value


@contextmanager
def signalled(node, number, handler):
    """Freezes the node, and signals this process once a request waits there."""

    def send():
        eventually(node.has_unread_request)
        os.kill(os.getpid(), number)

    before = signal.signal(number, handler)
    try:
        with node.frozen(), ThreadPoolExecutor() as pool:
            pool.submit(send)
            yield
    finally:
        signal.signal(number, before)


def test_threads_share_a_client(addr, key):
    with connect(addr) as client, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: round_trips(client, key + bytes([number])), range(16)))


def test_other_threads_run_while_a_call_waits_and_close_lets_it_end(lone):
    client = connect(lone.address)
    client.put("k", "v")
    with ThreadPoolExecutor() as pool:
        with lone.frozen():
            call = pool.submit(client.get, "k")
            eventually(lone.has_unread_request)
            client.close()
            assert not call.done()
        assert call.result().value == b"v"
    eventually(lambda: not lone.sockets())


@pytest.mark.parametrize("keys", [1, 20_000], ids=["one", "more than it holds"])
def test_ctrl_c_ends_a_call_and_the_client_goes_on(lone, keys):
    client = connect(lone.address)
    client.put("k", "v")
    # A shell's background job starts with SIGINT ignored, and Python then sets no handler.
    ctrl_c = signalled(lone, signal.SIGINT, signal.default_int_handler)
    with ctrl_c, pytest.raises(KeyboardInterrupt):
        client.get_many(["other"] * keys, timeout="1d")
    assert client.get("k").value == b"v"


def test_a_signal_handler_may_use_the_client_whose_call_it_interrupts(lone):
    client, seen = connect(lone.address), []
    client.put("k", "v")

    def handle(*_):
        lone.process.send_signal(signal.SIGCONT)
        seen.append(client.get("k"))

    with signalled(lone, signal.SIGUSR1, handle):
        assert [client.get("k")] == seen


def test_children_forked_among_busy_threads_get_their_own_connections(addr, key):
    client, done = connect(addr), threading.Event()

    def keep_busy(number):
        while not done.is_set():
            round_trips(client, key + bytes([number]), 1)

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(keep_busy, number) for number in range(4)]
        try:
            for _ in range(10):
                with forked(lambda: round_trips(client, key + b"child", 3)):
                    round_trips(client, key + b"parent", 3)
        finally:
            done.set()
        for thread in threads:
            thread.result()


def test_a_child_that_closes_the_client_leaves_the_parents_call_alone(lone):
    client = connect(lone.address)
    client.put("k", "v")
    with ThreadPoolExecutor() as pool:
        with lone.frozen():
            call = pool.submit(client.put, "k", "w")
            eventually(lone.has_unread_request)
            with forked(lambda: (client.close(), gc.collect())):
                pass
        assert call.result().timestamp == client.get("k").timestamp

"""Each outcome's exception, and bad input."""

import math
import pickle
from datetime import datetime, timedelta

import pytest

import ringkv
from cluster import cluster, free_address
from ringkv import InvalidError, Tuple

BAD_TTLS = [0, -1, 1e-9, math.nan, math.inf, 1e300, 10**400, "0s", "soon", timedelta(-1)]

WRONG_VALUES = [
    *((lambda c, ttl=ttl: c.put("k", "v", ttl=ttl), "ttl: ") for ttl in BAD_TTLS),
    (lambda c: c.get(""), "key"),
    (lambda c: c.get("k" * 5000), "key"),
    (lambda c: c.get("\ud800"), "key: .*surrogate"),
    (lambda c: c.put("k", bytes(4 * 2**20 + 1)), "value"),
    (lambda c: c.get("k", table="nowhere"), "nowhere"),
    (lambda c: list(c.scan("k", table="nowhere", limit=0)), "nowhere"),
    (lambda c: c.get("k", timeout=0), "timeout: "),
    (lambda c: c.get("k", consistency="most"), "consistency: .*quorum"),
    (lambda c: c.get("k", consistency=10**5000), "consistency: "),
    (lambda c: c.get("k", replica="nobody"), "replica: no node"),
    (lambda c: c.get("k", replica="1", consistency="all"), "takes no consistency"),
    (lambda c: c.put("k", "v", timestamp=-1), "timestamp: "),
    (lambda c: c.put("k", "v", timestamp=2**64), "timestamp: "),
    (lambda c: c.put("k", "v", context="?"), "not a context"),
    (lambda c: c.put("k", "v", index=[("a",)]), "index: "),
    (lambda c: c.incr("k", 2**63, table="counter"), "delta: "),
    (lambda c: c.incr("k"), "lww"),
    (lambda c: c.scan("k", limit=-1), "limit: "),
    (lambda c: c.batch("k", [("s",)]), "rows: "),
    (lambda c: c.create_table("t", conflicts="first"), "lww, siblings"),
    (lambda c: c.create_table("t", replicas=1000), "replicas: "),
    (lambda c: c.create_table("a b"), "table name"),
    (lambda c: Tuple().uint(-1), "number: "),
    (lambda c: Tuple().time(datetime(2026, 1, 1)), "no time zone"),
    (lambda c: Tuple.read(b"short").uint(), "no uint at byte 0"),
    (lambda c: Tuple.read(bytes(8)).time(), "time"),
]

WRONG_TYPES = [
    (lambda c: c.get(7), "key must be bytes or str, not int"),
    (lambda c: c.put("k", None), "value must be bytes or str, not NoneType"),
    (lambda c: c.get("k", tabel="t"), "'tabel'; this takes table"),
    (lambda c: c.get("k", ttl=5), "'ttl'"),
    (lambda c: c.put("k", "v", ttl=True), "ttl must be"),
    (lambda c: c.put("k", "v", timestamp=1.5), "timestamp must be an int"),
    (lambda c: c.put("k", "v", index="a=b"), "index must be"),
    (lambda c: c.put("k", "v", index={"a": 1}), "term must be"),
    (lambda c: c.get_many("key"), "keys must be a list"),
    (lambda c: c.get_many(range(2**62)), "a key must be"),
    (lambda c: c.set_add("k", ["a"], table="set"), "a member must be"),
    (lambda c: c.batch("k", ["sv"]), "a row of a batch must be"),
    (lambda c: c.scan("k", reverse="no"), "reverse must be a bool"),
    (lambda c: Tuple().time(0), "time must be a datetime"),
]


@pytest.mark.parametrize(("call", "cause"), WRONG_VALUES)
def test_a_wrong_value_is_invalid_and_names_its_cause(client, call, cause):
    with pytest.raises(InvalidError, match=cause):
        call(client)


@pytest.mark.parametrize(("call", "cause"), WRONG_TYPES)
def test_a_wrong_type_names_its_cause(client, call, cause):
    with pytest.raises(TypeError, match=cause):
        call(client)


def test_the_longest_times_are_taken(client, key):
    client.put(key, "v", ttl=1.8e13, timeout=1.8e13)
    assert client.get(key).value == b"v"


def test_bad_settings_name_their_cause(connect, addr):
    with pytest.raises(InvalidError, match="HOST:PORT"):
        connect("no-port")
    with pytest.raises(InvalidError, match="datacenter: "):
        connect(addr, datacenter="a b")
    with pytest.raises(TypeError, match="addr must be a str"):
        connect(7400)
    with pytest.raises(TypeError, match="'password'"):
        connect(addr, password="x")


def test_a_closed_client_says_so(client):
    client.close()
    client.close()
    with pytest.raises(InvalidError, match="closed"):
        client.get("k")


def test_an_older_timestamp_is_superseded(client, key):
    timestamp = client.put(key, "new", consistency="all").timestamp
    with pytest.raises(ringkv.SupersededError) as caught:
        client.put(key, "old", timestamp=timestamp - 1)
    assert client.get(key).value == b"new"
    assert type(pickle.loads(pickle.dumps(caught.value))) is ringkv.SupersededError


def test_an_address_where_nothing_listens_is_unreachable(connect):
    address = free_address()
    with pytest.raises(ringkv.UnreachableError, match=address):
        connect(address)


def test_a_lost_node_refuses_only_the_levels_that_need_it(connect):
    with cluster(2) as (first, second):
        client = connect(f"{first.address},{second.address}")
        client.put("k", "v", consistency="all")
        first.kill()
        with pytest.raises(ringkv.RefusedError):
            client.get("k", consistency="all", timeout=1)
        assert client.get("k", consistency="one").value == b"v"


def test_silence_leaves_a_write_unknown_and_a_read_refused(connect, lone):
    client = connect(lone.address)
    client.put("k", "v")
    with lone.frozen():
        with pytest.raises(ringkv.UnknownError):
            client.put("k", "v", timeout=0.3)
        with pytest.raises(ringkv.RefusedError):
            client.get_many(["k"] * 9000, timeout=0.1)
    assert client.get("k").value == b"v"

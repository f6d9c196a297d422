"""Every operation, through both clients."""

from datetime import UTC, datetime, timedelta

import pytest

import ringkv
from cluster import eventually
from ringkv import BatchRow, Tuple


def test_a_row_is_read_back_until_it_is_deleted(client, key):
    assert client.get(key) is None
    receipt = client.put(key, "héllo")
    row = client.get(key.decode())
    assert (row.key, row.sort, row.value) == (key, b"", "héllo".encode())
    assert (row.timestamp, receipt.sloppy) == (receipt.timestamp, False)
    assert (row.expires_at, row.context, row.count, row.members) == (None,) * 4
    assert row == client.get(key, consistency=3, min_timestamp=receipt.timestamp, table=None)
    assert r"value=b'h\xc3\xa9llo'" in repr(row)
    client.delete(key, consistency="ALL")
    assert client.get(key, consistency="one") is None


@pytest.mark.parametrize(
    "value",
    [b"", bytes(range(256)) * 16_384, bytearray(b"\0\xff"), memoryview(b"abcd")[::2]],
    ids=["empty", "largest", "bytearray", "memoryview"],
)
def test_any_bytes_are_a_value(client, key, value):
    client.put(key, value)
    assert client.get(key).value == value


@pytest.mark.parametrize("ttl", [3600, 3600.0, "1h", timedelta(hours=1)])
def test_a_ttl_may_be_given_in_any_form(client, key, ttl):
    client.put(key, "v", ttl=ttl)
    row = client.get(key)
    assert round((row.expires_at - row.timestamp) / 3600e6) == 1


def test_a_row_expires(client, key):
    client.put(key, "v", ttl=0.01)
    eventually(lambda: client.get(key) is None)


def test_get_many_keeps_the_order_of_more_keys_than_the_client_holds(client, key):
    keys = [key + b"%d" % number for number in range(9000)]
    stored = keys[::1000] + keys[-1:]
    for each in stored:
        client.put(each, each, sort="s")
    rows = client.get_many(iter(keys), sort="s")
    assert [row and row.value for row in rows] == [it if it in stored else None for it in keys]
    assert client.get_many([]) == []


def test_scans_page_by_themselves(client, key):
    sorts = [b"%05d" % number for number in range(2500)]
    client.batch(key, ((sort, sort) for sort in sorts))

    def scanned(**options):
        return [row.value for row in client.scan(key, **options)]

    assert scanned() == sorts
    assert scanned(reverse=True, limit=1001) == sorts[::-1][:1001]
    assert scanned(from_="00010", to="00013") == sorts[10:13]
    assert scanned(limit=0) == []


def test_a_batch_writes_deletes_and_indexes(client, key):
    client.put(key, "old", sort="a", index=[("tag", key), ("tag", "other")])
    assert set(client.get(key, sort="a").index) == {("tag", b"other"), ("tag", key)}
    receipt = client.batch(key, [("a", None), BatchRow("b", "new", {"tag": key})])
    rows = list(client.scan(key))
    assert [(row.sort, row.timestamp) for row in rows] == [(b"b", receipt.timestamp)]
    assert list(client.lookup("tag", key)) == rows


def test_lookups_page_by_themselves(client, key):
    sorts = [b"%04d" % number for number in range(1100)]
    client.batch(key, [(sort, "v", {"many": key}) for sort in sorts])
    assert sorted(row.sort for row in client.lookup("many", key)) == sorts
    assert len(list(client.lookup("many", key, limit=7))) == 7


def test_a_context_replaces_exactly_what_was_read(client, key):
    client.put(key, "a", table="siblings")
    seen = client.get(key, table="siblings")
    for value in ("b", "c"):
        client.put(key, value, table="siblings", context=seen.context)
    assert sorted(client.get(key, table="siblings").siblings) == [b"b", b"c"]
    client.merge(key, lambda siblings: b"+".join(sorted(siblings)), table="siblings")
    assert client.get(key, table="siblings").siblings == [b"b+c"]
    client.merge(key, repr, table="siblings", sort="absent")
    assert client.get(key, table="siblings", sort="absent").value == b"[]"


def test_a_merge_refuses_a_row_that_keeps_no_siblings(client, key):
    client.put(key, "v")
    with pytest.raises(ringkv.InvalidError, match="needs a siblings table"):
        client.merge(key, b"".join)


def test_a_counter_is_exact_past_64_bits(client, key):
    client.incr(key, table="counter")
    for delta in (2**63 - 1, 2**63 - 1, 2**63 - 1, -5):
        client.incr(key, delta, table="counter")
    assert client.get(key, table="counter").count == 3 * 2**63 - 7


def test_a_set_gains_and_loses_members(client, key):
    client.set_add(key, "red", b"\xff", "blue", table="set")
    client.set_remove(key, "red", table="set")
    assert client.get(key, table="set").members == {b"\xff", b"blue"}


def test_each_replica_can_be_read_alone(client, key, nodes):
    client.put(key, "v", consistency="all")
    replicas = client.locate(key)
    assert sorted(replicas) == sorted(node.address for node in nodes)
    for replica in replicas:
        assert client.get(key, replica=replica).value == b"v"
    assert [row and row.value for row in client.get_many([key, "?"], replica=replica)] == [
        b"v",
        None,
    ]


def test_tables_are_created_listed_and_dropped(client):
    client.create_table("brief", conflicts="set", replicas=2, consistency="one", grace="1h")
    table = client.tables()[-1]
    assert (table.name, table.conflicts, table.consistency) == ("brief", "set", "one")
    assert table.replicas.endswith("=2") and table.grace == timedelta(hours=1)
    assert len(client.locate("k", table="brief")) == 2
    client.drop_table("brief")
    assert table not in client.tables()


def test_tuples_sort_as_their_parts_and_read_back(client, key):
    times = [datetime(year, 1, 1, 0, 0, 0, 1, UTC) for year in (1, 1969, 2026, 9999)]
    parts = [(time, number) for time in times for number in (2**63 - 1, 0, -(2**63))]
    prefix = Tuple().text("é").bytes(b"\0")
    sorts = [prefix.time(time).descending().int(number).uint(7) for time, number in parts]
    assert sorted(set(sorts)) == sorts
    client.batch(key, [(sort, "") for sort in [*sorts, Tuple().text("ê")]])
    rows = client.scan(key, from_=prefix, to=prefix.end())
    reads = [Tuple.read(row.sort) for row in rows]
    found = [(it.text(), it.bytes(), it.time(), it.descending().int(), it.uint()) for it in reads]
    assert found == [("é", b"\0", *pair, 7) for pair in parts]

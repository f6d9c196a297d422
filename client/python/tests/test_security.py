"""TLS and tokens."""

import subprocess
import sys
from pathlib import Path

import pytest

import ringkv
from cluster import cluster
from forks import forked


@pytest.fixture(scope="module")
def node():
    with cluster(1, "--secure") as [node]:
        node.ca_file, node.token_file = node.directory / "ca.pem", node.directory / "admin.token"
        yield node


def test_credentials_come_from_files(connect, node, key):
    client = connect(node.address, ca_file=node.ca_file, token_file=str(node.token_file))
    client.put(key, bytes(100_000))
    assert client.get(key).value == bytes(100_000)


def test_credentials_and_the_address_come_from_the_environment(connect, node, monkeypatch):
    monkeypatch.setenv("RINGKV_ADDR", node.address)
    monkeypatch.setenv("RINGKV_CA_FILE", str(node.ca_file))
    monkeypatch.setenv("RINGKV_TOKEN", node.token_file.read_text())
    assert connect().locate("k") == [node.address]


def test_a_read_only_token_cannot_write(connect, node, key):
    admin = ["--ca-file", node.ca_file, "--token-file", node.token_file]
    token = node.ask("token", "create", "--read-only", *admin)
    client = connect(node.address, ca_file=node.ca_file, token=token)
    assert client.get(key) is None
    with pytest.raises(ringkv.RefusedError, match="token"):
        client.put(key, "v")


def test_missing_or_wrong_credentials_are_refused(connect, node, nodes):
    other_ca_file = nodes[0].directory / "ca.pem"
    for options, cause in [
        ({}, "TLS"),
        ({"ca_file": node.ca_file}, "token"),
        ({"ca_file": other_ca_file, "token_file": node.token_file}, "certificate"),
    ]:
        with pytest.raises(ringkv.RefusedError, match=cause):
            connect(node.address, **options)


def test_unusable_credentials_are_invalid_and_show_no_token(connect, node):
    token = node.token_file.read_text().strip()
    for options in [{"token_file": token}, {"token": f"?{token}"}, {"ca_file": node.token_file}]:
        with pytest.raises(ringkv.InvalidError) as caught:
            connect(node.address, **options)
        assert token not in str(caught.value)


def test_parent_and_child_each_have_their_own_tls_session(node, key):
    client = ringkv.connect(node.address, ca_file=node.ca_file, token_file=node.token_file)
    with forked(lambda: client.put(key, "child")):
        pass
    assert client.get(key).value == b"child"


FORK_DURING_HANDSHAKES = """
import sys, threading, ringkv
from contextlib import ExitStack
from forks import forked

def connect():
    ringkv.connect(sys.argv[1], ca_file=sys.argv[2], token_file=sys.argv[3], timeout=60)

thread = threading.Thread(target=connect)
thread.start()
with ExitStack() as children:
    for _ in range(8):
        children.enter_context(forked(connect))
        thread.join(0.001)
"""


def test_children_forked_during_another_threads_handshake_can_connect(node):
    # In a fresh process, where the first handshake also seeds the random numbers.
    script = [sys.executable, "-c", FORK_DURING_HANDSHAKES]
    command = [*script, node.address, node.ca_file, node.token_file]
    subprocess.run(command, check=True, cwd=Path(__file__).parent)

import asyncio
import inspect
import os

import pytest

import ringkv
from cluster import PATIENCE_SECONDS, cluster

for name in ("RINGKV_ADDR", "RINGKV_TOKEN", "RINGKV_CA_FILE", "RINGKV_DATACENTER"):
    os.environ.pop(name, None)


class Awaited:
    """An `AsyncClient` that is called as a `Client` is, so that one test serves both."""

    def __init__(self, runner, client):
        self.runner, self.client = runner, client

    def __getattr__(self, name):
        async def collect(rows):
            return [row async for row in rows]

        def call(*arguments, **options):
            result = getattr(self.client, name)(*arguments, **options)
            return self.runner.run(collect(result) if inspect.isasyncgen(result) else result)

        return call


@pytest.fixture(scope="session")
def nodes():
    with cluster(3) as nodes, ringkv.connect(nodes[0].address, timeout=PATIENCE_SECONDS) as client:
        for conflicts in ("siblings", "counter", "set"):
            client.create_table(conflicts, conflicts=conflicts)
        yield nodes


@pytest.fixture
def addr(nodes):
    return nodes[0].address


@pytest.fixture
def lone():
    """A node that the test may freeze or kill."""
    with cluster(1) as [node]:
        yield node


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with asyncio.Runner() as runner:

        def connect(*arguments, timeout=PATIENCE_SECONDS, **options):
            if request.param == "blocking":
                return ringkv.connect(*arguments, timeout=timeout, **options)
            connecting = ringkv.connect_async(*arguments, timeout=timeout, **options)
            return Awaited(runner, runner.run(connecting))

        yield connect


@pytest.fixture
def client(connect, addr):
    return connect(addr)


@pytest.fixture
def key(request):
    return request.node.nodeid.encode()

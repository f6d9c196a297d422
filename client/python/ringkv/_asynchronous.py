"""The client for asyncio."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from . import _options as takes
from ._native import Receipt, Request, Row, Table
from ._options import BatchRows, Data
from ._pump import Pumps

if TYPE_CHECKING:
    from ._native import _PageRequest

Result = TypeVar("Result")


async def connect_async(
    addr: str | None = None, **options: Unpack[takes.ConnectOptions]
) -> "AsyncClient":
    """Makes an `AsyncClient`, and makes sure that the cluster answers."""
    # Resolving a name blocks, which is why asyncio does it on a thread too.
    client = await asyncio.to_thread(AsyncClient, addr, **options)
    try:
        await client.tables()
    except BaseException:
        await client.close()
        raise
    return client


class AsyncClient:
    """A client of the cluster that has a node at any of `HOST:PORT[,HOST:PORT...]`.

    It resolves the names at once, and connects from each event loop that uses it. Calls made in one
    turn of a loop leave together. Cancelling one harms no other, but it may still take effect.
    """

    def __init__(self, addr: str | None = None, **options: Unpack[takes.ConnectOptions]) -> None:
        self._pumps = Pumps(takes.settings(addr, options))
        # A loop holds on to its readers, so the connections would outlive a forgotten client.
        weakref.finalize(self, self._pumps.close)

    def __repr__(self) -> str:
        return f"<ringkv.AsyncClient {self._pumps.settings.addresses}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Takes no more calls, and disconnects once those under way have ended."""
        self._pumps.close()
        # An idle pump disconnects in the loop's next turn.
        await asyncio.sleep(0)

    async def get(self, key: Data, **options: Unpack[takes.GetOptions]) -> Row | None:
        """Reads a row. `None` means that it is absent, never that it could not be read."""
        return await self._call(Request.get(key, options))

    async def get_many(
        self, keys: Iterable[Data], **options: Unpack[takes.GetOptions]
    ) -> list[Row | None]:
        """Reads the same sort key under many keys at once, and answers in their order."""
        return await self._call(Request.get_many(keys, options))

    async def put(self, key: Data, value: Data, **options: Unpack[takes.PutOptions]) -> Receipt:
        """Stores a row."""
        return await self._call(Request.put(key, value, options))

    async def delete(self, key: Data, **options: Unpack[takes.DeleteOptions]) -> Receipt:
        """Deletes a row, whether or not it exists."""
        return await self._call(Request.delete(key, options))

    async def batch(
        self, key: Data, rows: BatchRows, **options: Unpack[takes.BatchOptions]
    ) -> Receipt:
        """Writes rows of one partition under one timestamp. If it is done, all of them are."""
        return await self._call(Request.batch(key, rows, options))

    def scan(self, key: Data, **options: Unpack[takes.ScanOptions]) -> AsyncIterator[Row]:
        """The rows of a partition with `from_ <= sort < to`. The timeout is for each page."""
        return self._rows(Request.scan(key, options))

    def lookup(
        self, name: str, term: Data, **options: Unpack[takes.LookupOptions]
    ) -> AsyncIterator[Row]:
        """The rows that carry `term` in the index `name`. The timeout is for each page."""
        return self._rows(Request.lookup(name, term, options))

    async def merge(
        self,
        key: Data,
        function: Callable[[list[bytes]], Data],
        **options: Unpack[takes.MergeOptions],
    ) -> Receipt:
        """Replaces a row's siblings, if it has any, with what `function` makes of them."""
        siblings, context = await self._call(Request.siblings(key, options))
        return await self.put(key, function(siblings), context=context, **options)

    async def incr(self, key: Data, delta: int = 1, **options: Unpack[takes.RowOptions]) -> Receipt:
        """Adds to a counter. If you repeat one of unknown outcome, it may count twice."""
        return await self._call(Request.incr(key, delta, options))

    async def set_add(
        self, key: Data, *members: Data, **options: Unpack[takes.SetOptions]
    ) -> Receipt:
        """Adds members to a set."""
        return await self._call(Request.change_set(key, members, (), options))

    async def set_remove(
        self, key: Data, *members: Data, **options: Unpack[takes.SetOptions]
    ) -> Receipt:
        """Removes members from a set. A concurrent add of one of them wins."""
        return await self._call(Request.change_set(key, (), members, options))

    async def locate(self, key: Data, **options: Unpack[takes.TableOptions]) -> list[str]:
        """The addresses of the nodes that hold a key, first choice first."""
        return await self._call(Request.locate(key, options))

    async def tables(self, **options: Unpack[takes.CallOptions]) -> list[Table]:
        """The tables, oldest first."""
        return await self._call(Request.tables(options))

    async def create_table(self, name: str, **options: Unpack[takes.CreateTableOptions]) -> None:
        """Creates a table. If the outcome is unknown, `tables` shows it."""
        await self._call(Request.create_table(name, options))

    async def drop_table(self, name: str, **options: Unpack[takes.CallOptions]) -> None:
        """Drops a table with all its rows."""
        await self._call(Request.drop_table(name, options))

    async def _rows(self, request: "_PageRequest | None") -> AsyncIterator[Row]:
        while request:
            rows, request = await self._call(request)
            for row in rows:
                yield row

    async def _call(self, request: Request[Result]) -> Result:
        result = await self._pumps.submit(request)
        return await self._call(result) if isinstance(result, Request) else result

"""The client whose calls block."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Self, Unpack

from . import _options as takes
from ._native import Blocking, Receipt, Request, Row, Table
from ._options import BatchRows, Data

if TYPE_CHECKING:
    from ._native import _PageRequest


def connect(addr: str | None = None, **options: Unpack[takes.ConnectOptions]) -> "Client":
    """Makes a `Client`, and makes sure that the cluster answers."""
    client = Client(addr, **options)
    client.tables()
    return client


class Client:
    """A client of the cluster that has a node at any of `HOST:PORT[,HOST:PORT...]`.

    It connects on first use. Threads may share it, and after a fork the child connects anew.
    """

    def __init__(self, addr: str | None = None, **options: Unpack[takes.ConnectOptions]) -> None:
        self._settings = takes.settings(addr, options)
        self._driver = Blocking(self._settings)
        self._call = self._driver.call

    def __repr__(self) -> str:
        return f"<ringkv.Client {self._settings.addresses}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Takes no more calls, and disconnects once those under way have ended."""
        self._driver.close()

    def get(self, key: Data, **options: Unpack[takes.GetOptions]) -> Row | None:
        """Reads a row. `None` means that it is absent, never that it could not be read."""
        return self._call(Request.get(key, options))

    def get_many(
        self, keys: Iterable[Data], **options: Unpack[takes.GetOptions]
    ) -> list[Row | None]:
        """Reads the same sort key under many keys at once, and answers in their order."""
        return self._call(Request.get_many(keys, options))

    def put(self, key: Data, value: Data, **options: Unpack[takes.PutOptions]) -> Receipt:
        """Stores a row."""
        return self._call(Request.put(key, value, options))

    def delete(self, key: Data, **options: Unpack[takes.DeleteOptions]) -> Receipt:
        """Deletes a row, whether or not it exists."""
        return self._call(Request.delete(key, options))

    def batch(self, key: Data, rows: BatchRows, **options: Unpack[takes.BatchOptions]) -> Receipt:
        """Writes rows of one partition under one timestamp. If it is done, all of them are."""
        return self._call(Request.batch(key, rows, options))

    def scan(self, key: Data, **options: Unpack[takes.ScanOptions]) -> Iterator[Row]:
        """The rows of a partition with `from_ <= sort < to`. The timeout is for each page."""
        return self._rows(Request.scan(key, options))

    def lookup(
        self, name: str, term: Data, **options: Unpack[takes.LookupOptions]
    ) -> Iterator[Row]:
        """The rows that carry `term` in the index `name`. The timeout is for each page."""
        return self._rows(Request.lookup(name, term, options))

    def merge(
        self,
        key: Data,
        function: Callable[[list[bytes]], Data],
        **options: Unpack[takes.MergeOptions],
    ) -> Receipt:
        """Replaces a row's siblings, if it has any, with what `function` makes of them."""
        siblings, context = self._call(Request.siblings(key, options))
        return self.put(key, function(siblings), context=context, **options)

    def incr(self, key: Data, delta: int = 1, **options: Unpack[takes.RowOptions]) -> Receipt:
        """Adds to a counter. If you repeat one of unknown outcome, it may count twice."""
        return self._call(Request.incr(key, delta, options))

    def set_add(self, key: Data, *members: Data, **options: Unpack[takes.SetOptions]) -> Receipt:
        """Adds members to a set."""
        return self._call(Request.change_set(key, members, (), options))

    def set_remove(self, key: Data, *members: Data, **options: Unpack[takes.SetOptions]) -> Receipt:
        """Removes members from a set. A concurrent add of one of them wins."""
        return self._call(Request.change_set(key, (), members, options))

    def locate(self, key: Data, **options: Unpack[takes.TableOptions]) -> list[str]:
        """The addresses of the nodes that hold a key, first choice first."""
        return self._call(Request.locate(key, options))

    def tables(self, **options: Unpack[takes.CallOptions]) -> list[Table]:
        """The tables, oldest first."""
        return self._call(Request.tables(options))

    def create_table(self, name: str, **options: Unpack[takes.CreateTableOptions]) -> None:
        """Creates a table. If the outcome is unknown, `tables` shows it."""
        self._call(Request.create_table(name, options))

    def drop_table(self, name: str, **options: Unpack[takes.CallOptions]) -> None:
        """Drops a table with all its rows."""
        self._call(Request.drop_table(name, options))

    def _rows(self, request: "_PageRequest | None") -> Iterator[Row]:
        while request:
            rows, request = self._call(request)
            yield from rows

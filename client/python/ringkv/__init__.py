"""The Python client of ringkv, a replicated key-value store.

`connect` gives a client whose calls block, and `connect_async` one for asyncio.
"""

from ._asynchronous import AsyncClient, connect_async
from ._blocking import Client, connect
from ._errors import (
    Error,
    InvalidError,
    RefusedError,
    SupersededError,
    UnknownError,
    UnreachableError,
)
from ._native import Parts, Receipt, Row, Table, Tuple
from ._options import BatchRow, Data

__all__ = [
    "AsyncClient",
    "BatchRow",
    "Client",
    "Data",
    "Error",
    "InvalidError",
    "Parts",
    "Receipt",
    "RefusedError",
    "Row",
    "SupersededError",
    "Table",
    "Tuple",
    "UnknownError",
    "UnreachableError",
    "connect",
    "connect_async",
]

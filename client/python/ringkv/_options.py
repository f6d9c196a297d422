"""The arguments of both clients. The native module checks them; these types describe them."""

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Literal, NamedTuple, TypeAlias, TypedDict

from ._native import Settings, Tuple

ADDRESS_DEFAULT = "127.0.0.1:7400"

Data: TypeAlias = bytes | str | bytearray | memoryview | Tuple
Duration: TypeAlias = float | timedelta | str
Index: TypeAlias = Mapping[str, Data] | Iterable[tuple[str, Data]]


class BatchRow(NamedTuple):
    """One row of a batch. A value of `None` deletes it."""

    sort: Data
    value: Data | None
    terms: Index | None = None


BatchRows: TypeAlias = Iterable[tuple[Data, Data | None] | tuple[Data, Data | None, Index | None]]


class CallOptions(TypedDict, total=False):
    timeout: Duration | None


class ConnectOptions(CallOptions, total=False):
    token: str | None
    token_file: str | os.PathLike[str] | None
    ca_file: str | os.PathLike[str] | None
    datacenter: str | None


class TableOptions(CallOptions, total=False):
    table: str | None


class DataOptions(TableOptions, total=False):
    consistency: str | int | None


class RowOptions(DataOptions, total=False):
    sort: Data | None


class GetOptions(RowOptions, total=False):
    replica: str | None
    min_timestamp: int | None


class SetOptions(RowOptions, total=False):
    context: str | None


class DeleteOptions(SetOptions, total=False):
    timestamp: int | None


class BatchOptions(DataOptions, total=False):
    ttl: Duration | None


class MergeOptions(RowOptions, BatchOptions):
    pass


class PutOptions(DeleteOptions, BatchOptions, total=False):
    index: Index | None


class LookupOptions(DataOptions, total=False):
    limit: int | None


class ScanOptions(LookupOptions, total=False):
    from_: Data | None
    to: Data | None
    reverse: bool | None


class CreateTableOptions(CallOptions, total=False):
    conflicts: Literal["lww", "siblings", "counter", "set"] | None
    replicas: int | str | None
    consistency: str | int | None
    grace: Duration | None


def settings(addr: str | None, options: ConnectOptions) -> Settings:
    """Fills in what the environment gives. The native module does so for the credentials."""
    if addr is None:
        addr = os.environ.get("RINGKV_ADDR") or ADDRESS_DEFAULT
    if options.get("datacenter") is None:
        options = options | {"datacenter": os.environ.get("RINGKV_DATACENTER") or None}
    return Settings(addr, **options)

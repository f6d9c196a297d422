"""A fund ledger: each customer's transactions in time order, and a lookup by fund.

Start `ringkv dev`, and run `python client/python/examples/ledger.py [ADDR]`.
"""

import json
import sys
from datetime import UTC, datetime, timedelta

import ringkv
from ringkv import BatchRow, Tuple

TABLE = "ledger"
ISINS = ("XX0000000010", "XX0000000028", "XX0000000036")
FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC)


def start_of(day: int) -> Tuple:
    return Tuple().time(FIRST_DAY + timedelta(days=day))


def record_purchase(client: ringkv.Client, customer: int, day: int) -> None:
    """A purchase and its fee are one batch, so a done write has both."""
    isin, txn_id = ISINS[day % len(ISINS)], 1000 * customer + 2 * day

    def value(kind: str, units: str, amount: str) -> str:
        fields = {
            "kind": kind,
            "isin": isin,
            "scheme_id": 100 + day % 3,
            "units": units,
            "nav": "40.00",
            "amount": amount,
            "status": "SETTLED",
        }
        return json.dumps(fields, separators=(",", ":")).ljust(250)

    rows = [
        BatchRow(start_of(day).uint(txn_id), value("purchase", "12.500", "500.00"), {"isin": isin}),
        BatchRow(start_of(day).uint(txn_id + 1), value("fee", "0.000", "0.03")),
    ]
    client.batch(f"customer/{customer}", rows, table=TABLE)


def line(row: ringkv.Row) -> str:
    sort = Tuple.read(row.sort)
    day, txn_id = (sort.time() - FIRST_DAY).days, sort.uint()
    return "day {}  txn {}  {kind:8} {amount:>7}  {status}".format(
        day, txn_id, **json.loads(row.value)
    )


def run(client: ringkv.Client) -> None:
    if all(table.name != TABLE for table in client.tables()):
        client.create_table(TABLE)
    for customer in range(1, 6):
        for day in range(30):
            record_purchase(client, customer, day)

    print("Statement of customer 3 for days 10 and 11, newest first:")
    rows = client.scan("customer/3", table=TABLE, from_=start_of(10), to=start_of(12), reverse=True)
    for row in rows:
        print(f"  {line(row)}")

    purchases = sum(1 for _ in client.lookup("isin", ISINS[0], table=TABLE))
    print(f"{purchases} purchases of {ISINS[0]}")


if __name__ == "__main__":
    try:
        with ringkv.connect(sys.argv[1] if len(sys.argv) > 1 else None) as client:
            run(client)
    except ringkv.Error as error:
        sys.exit(f"error: {error}")

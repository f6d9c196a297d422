//! A fund ledger: each customer's transactions in time order, and a lookup by fund.
//!
//! Start `ringkv dev`, and run `cargo run -p ringkv-client --example ledger [ADDR]`.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use ringkv_client::blocking::Client;
use ringkv_client::tuple::Tuple;
use ringkv_client::{BatchRow, Entry, PageOptions, Range, TableSpec, WriteOptions};
use serde_json::{Value, json};

const TABLE: &str = "ledger";
const ISINS: [&str; 3] = ["XX0000000010", "XX0000000028", "XX0000000036"];
const DAY_SECONDS: u64 = 86_400;
/// The start of 2026.
const FIRST_DAY: u64 = 20_454;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

fn start_of(day: u64) -> Tuple {
    Tuple::new().time(UNIX_EPOCH + Duration::from_secs((FIRST_DAY + day) * DAY_SECONDS))
}

/// A purchase and its fee are one batch, so a done write has both.
fn record_purchase(client: &Client, customer: u64, day: u64) -> Outcome<()> {
    let (isin, txn_id) = (ISINS[day as usize % ISINS.len()], 1000 * customer + 2 * day);
    let row = |kind: &str, units: &str, amount: &str| {
        let (scheme_id, status) = (100 + day % 3, "SETTLED");
        let row = json!({ "kind": kind, "isin": isin, "scheme_id": scheme_id, "units": units, "nav": "40.00", "amount": amount, "status": status });
        format!("{:250}", row.to_string())
    };
    let (purchase, fee) = (row("purchase", "12.500", "500.00"), row("fee", "0.000", "0.03"));
    let sorts = [txn_id, txn_id + 1].map(|id| start_of(day).uint(id));
    let rows = [
        BatchRow {
            sort: sorts[0].as_ref(),
            value: Some(purchase.as_bytes()),
            index: &[("isin", isin.as_bytes())],
        },
        BatchRow { sort: sorts[1].as_ref(), value: Some(fee.as_bytes()), index: &[] },
    ];
    client.batch(
        format!("customer/{customer}"),
        &rows,
        WriteOptions { table: TABLE, ..Default::default() },
    )?;
    Ok(())
}

fn line(entry: &Entry) -> Outcome<String> {
    let mut sort = Tuple::read(entry.sort());
    let (time, txn_id) = sort.time().zip(sort.uint()).ok_or("not a ledger row")?;
    let day = time.duration_since(UNIX_EPOCH)?.as_secs() / DAY_SECONDS - FIRST_DAY;
    let row: Value = serde_json::from_slice(&entry.value)?;
    let [kind, amount, status] =
        ["kind", "amount", "status"].map(|name| row[name].as_str().unwrap_or("?"));
    Ok(format!("day {day}  txn {txn_id}  {kind:8} {amount:>7}  {status}"))
}

pub(crate) fn run(address: &str, out: &mut impl Write) -> Outcome<()> {
    let client = Client::connect(address)?;
    if client.cluster()?.table_named(TABLE).is_err() {
        client.create_table(&TableSpec::new(TABLE))?;
    }
    for (customer, day) in (1..=5).flat_map(|customer| (0..30).map(move |day| (customer, day))) {
        record_purchase(&client, customer, day)?;
    }

    writeln!(out, "Statement of customer 3 for days 10 and 11, newest first:")?;
    let (from, to, options) =
        (start_of(10), start_of(12), PageOptions { table: TABLE, ..Default::default() });
    let range = Range { from: from.as_ref(), to: Some(to.as_ref()), reverse: true };
    for entry in client.scan("customer/3", range, options)?.entries {
        writeln!(out, "  {}", line(&entry)?)?;
    }

    let (mut purchases, mut cursor) = (0, None);
    loop {
        let page = client.lookup(
            "isin",
            ISINS[0],
            PageOptions { limit: 20, cursor: cursor.as_ref(), ..options },
        )?;
        (purchases, cursor) = (purchases + page.entries.len(), page.cursor);
        if cursor.is_none() {
            return Ok(writeln!(out, "{purchases} purchases of {}", ISINS[0])?);
        }
    }
}

fn main() -> Outcome<()> {
    run(&std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into()), &mut io::stdout())
}

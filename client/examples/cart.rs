//! A shopping cart that two devices change at once, and that loses neither change.
//!
//! Start `ringkv dev`, and run `cargo run -p ringkv-client --example cart [ADDR]`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use ringkv_client::blocking::Client;
use ringkv_client::{Conflicts, GetOptions, TableSpec, WriteOptions};

const TABLE: &str = "carts";
const CART: &str = "cart/7";

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// A cart is a line for each item. A removal must be kept as a line too, or a merge would undo it.
fn merged(siblings: &[impl AsRef<[u8]>], change: &str) -> String {
    let texts: Vec<_> = siblings.iter().map(|it| String::from_utf8_lossy(it.as_ref())).collect();
    let lines = BTreeSet::from_iter(texts.iter().flat_map(|text| text.lines()).chain([change]));
    Vec::from_iter(lines).join("\n")
}

fn items(cart: &str) -> Vec<&str> {
    let is_kept = |item: &&str| cart.lines().all(|line| line.strip_prefix('-') != Some(item));
    cart.lines().filter_map(|line| line.strip_prefix('+')).filter(is_kept).collect()
}

pub(crate) fn run(address: &str, out: &mut impl Write) -> Outcome<()> {
    let client = Client::connect(address)?;
    if client.cluster()?.table_named(TABLE).is_err() {
        client
            .create_table(&TableSpec { conflicts: Conflicts::Siblings, ..TableSpec::new(TABLE) })?;
    }
    let options = WriteOptions { table: TABLE, ..Default::default() };
    let read = || -> Outcome<_> {
        Ok(client
            .get_with(CART, GetOptions { table: TABLE, ..Default::default() })?
            .ok_or("no cart")?)
    };
    client.delete_with(CART, options)?;
    client.merge(CART, options, |siblings| merged(siblings, "+tea"))?;

    // A phone and a laptop have read the same cart, and each writes back its own change.
    let seen = read()?;
    let context = seen.context();
    for change in ["+milk", "-tea"] {
        client.put_with(
            CART,
            merged(&seen.siblings(), change),
            WriteOptions { context: context.as_ref(), ..options },
        )?;
    }
    writeln!(out, "{} siblings after two concurrent changes", read()?.siblings().len())?;

    client.merge(CART, options, |siblings| merged(siblings, "+bread"))?;
    let cart = read()?;
    let (count, text) = (cart.siblings().len(), String::from_utf8_lossy(&cart.value));
    Ok(writeln!(out, "{count} after the next change, holding {}", items(&text).join(" and "))?)
}

fn main() -> Outcome<()> {
    run(&std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into()), &mut io::stdout())
}

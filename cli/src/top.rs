//! `top`: rates, percentiles and hot keys, from the difference between two looks at every node.

#![allow(clippy::disallowed_methods, reason = "it refreshes by the real clock")]

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::time::Duration;

use bytesize::ByteSize;
use ringkv_client::blocking::Client;
use ringkv_client::vitals::{HotKey, RequestKind, ShardVitals, Vitals};
use ringkv_client::{Cluster, Error, Histogram, NodeOutcome, printable};
use serde_json::{Value, json};

use crate::arguments::{Connection, parse_duration};
use crate::output::{Outcome, millis, print_more, table_name, table_of};

const LOOK_TIMEOUT: Duration = Duration::from_secs(2);
const HOT_KEYS_SHOWN: usize = 5;
/// A key with less of its shard's requests may be there by chance.
const HOT_SHARE_MIN: f64 = 0.01;
const HOT_RATE_MIN: f64 = 2.0;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, clap::Args)]
pub struct Top {
    /// Show one view and exit, as it does where the output is no terminal
    #[arg(long)]
    once: bool,
    /// The time that a view covers
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
    #[command(flatten)]
    connection: Connection,
}

type Look = Vec<NodeOutcome<Vitals>>;

/// It fails only if no node answers.
pub(crate) fn look(client: &Client, connection: &Connection) -> Result<Look, Error> {
    let nodes = client.with_timeout(connection.timeout.unwrap_or(LOOK_TIMEOUT)).vitals()?;
    match nodes.iter().all(|node| node.result.is_err()) {
        true => Err(nodes[0].result.clone().expect_err("all failed")),
        false => Ok(nodes),
    }
}

pub(crate) fn top(Top { once, interval, connection }: &Top) -> Outcome {
    let (client, is_live) = (connection.client()?, !once && io::stdout().is_terminal());
    let mut earlier = look(&client, connection)?;
    loop {
        std::thread::sleep(*interval);
        let now = look(&client, connection)?;
        let view = View::between(&earlier, &now, &*client.cluster()?);
        let text = match connection.json {
            true => format!(
                "{}\n",
                json!({ "shards": view.shards, "hot_keys": view.hot_keys, "findings": view.findings })
            ),
            false => format!("{}{}\n", if is_live { CLEAR_SCREEN } else { "" }, view.text()),
        };
        if !print_more(text.as_bytes())? || !is_live {
            return Ok(());
        }
        earlier = now;
    }
}

#[derive(Default)]
struct View {
    shards: Vec<Value>,
    hot_keys: Vec<Value>,
    findings: Vec<String>,
}

fn shard_json(node: SocketAddr, index: usize, shard: &ShardVitals, during: Duration) -> Value {
    let rate = |count: u64| (count as f64 / during.as_secs_f64().max(0.001)).round() as u64;
    let [gets, writes, updates, scans, lookups] = shard.requests.each_ref().map(Histogram::count);
    let at = |times: &Histogram, share| times.quantile(share).map(millis);
    let (engine, requests) = (&shard.engine, &shard.requests);
    let all_writes = [RequestKind::Write, RequestKind::Update].map(|kind| &requests[kind as usize]);
    let (all_writes, all_gets) =
        (all_writes.into_iter().sum(), &requests[RequestKind::Get as usize]);
    json!({
        "node": node, "shard": index,
        "gets": rate(gets), "writes": rate(writes + updates), "scans": rate(scans + lookups),
        "errors": rate(shard.failures + shard.overloads),
        "get_p50_ms": at(all_gets, 0.5), "get_p99_ms": at(all_gets, 0.99),
        "write_p50_ms": at(&all_writes, 0.5), "write_p99_ms": at(&all_writes, 0.99),
        "log_sync_p99_ms": at(&engine.log_syncs, 0.99), "disk_read_p99_ms": at(&engine.disk_reads, 0.99),
        "cache_hit_percent": (100 * engine.cache_hits).checked_div(engine.cache_hits + engine.cache_misses),
        "runs": engine.runs, "queued": ByteSize(shard.queued_bytes).to_string(),
    })
}

impl View {
    fn between(earlier: &Look, now: &Look, cluster: &Cluster) -> Self {
        let (mut view, mut hot) = (Self::default(), Vec::<(SocketAddr, HotKey)>::new());
        for NodeOutcome { node, result } in now {
            let was = earlier
                .iter()
                .find(|it| it.node.id == node.id)
                .and_then(|it| it.result.as_ref().ok());
            let (address, vitals) = match (result, was) {
                (Ok(vitals), Some(was)) => (node.address, vitals.clone().since(was)),
                (Ok(_), None) => continue,
                (Err(error), _) => {
                    view.findings.push(format!("{}: no answer: {error}", node.address));
                    continue;
                }
            };
            for (index, shard) in vitals.shards.iter().enumerate() {
                view.shards.push(shard_json(address, index, shard, vitals.at));
                hot.extend(
                    shard
                        .hot_keys
                        .iter()
                        .filter(|it| it.share() >= HOT_SHARE_MIN && it.rate() >= HOT_RATE_MIN)
                        .map(|it| (address, it.clone())),
                );
            }
            view.findings.extend(
                vitals
                    .findings()
                    .iter()
                    .chain(&vitals.report.warnings)
                    .map(|text| format!("{address}: {text}")),
            );
        }
        hot.sort_by(|a, b| b.1.rate().total_cmp(&a.1.rate()));
        view.hot_keys.extend(hot.iter().take(HOT_KEYS_SHOWN).map(|(node, it)| {
            json!({
                "node": node, "table": table_name(cluster, it.table), "key": String::from_utf8_lossy(&it.key),
                "rate": it.rate().round() as u64, "percent": (100.0 * it.share()).round() as u64,
            })
        }));
        view
    }

    fn text(&self) -> String {
        let shards = [
            "NODE",
            "SHARD",
            "GET/S",
            "WRITE/S",
            "SCAN/S",
            "ERR/S",
            "GET-P50",
            "P99",
            "WRITE-P50",
            "P99",
            "SYNC-P99",
            "READ-P99",
            "HIT%",
            "RUNS",
            "QUEUED",
        ];
        let mut parts = vec![table_of(shards, &self.shards) + "\ntimes are in milliseconds"];
        if !self.hot_keys.is_empty() {
            parts.push(table_of(
                ["NODE", "TABLE", "HOT KEY", "REQ/S", "% OF SHARD"],
                &self.hot_keys,
            ));
        }
        if !self.findings.is_empty() {
            parts.push(Vec::from_iter(self.findings.iter().map(|text| printable(text))).join("\n"));
        }
        parts.join("\n\n")
    }
}

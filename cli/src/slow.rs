//! `slow`: the slowest recent requests of all nodes, and what each waited for.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use ringkv_client::vitals::{RequestKind, SlowRequest};
use serde_json::json;

use crate::arguments::Connection;
use crate::output::{Outcome, millis, note, print_line, table_name, table_of};
use crate::top::look;

#[derive(Debug, clap::Args)]
pub struct Slow {
    /// How many to show
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: usize,
    #[command(flatten)]
    connection: Connection,
}

pub(crate) fn slow(Slow { limit, connection }: &Slow) -> Outcome {
    let client = connection.client()?;
    let (nodes, cluster, mut slowest) = (look(&client, connection)?, client.cluster()?, Vec::new());
    for outcome in &nodes {
        let address = outcome.node.address;
        match &outcome.result {
            Err(error) => note(format_args!("warning: {address}: {error}")),
            Ok(vitals) => {
                for (index, shard) in vitals.shards.iter().enumerate() {
                    slowest.extend(shard.slowest.iter().map(|request| (address, index, request)));
                }
            }
        }
    }
    slowest.sort_by_key(|(_, _, request)| Reverse(request.took()));
    let objects = Vec::from_iter(slowest.into_iter().take(*limit).map(|(node, shard, request)| {
        let SlowRequest { ended_at, kind, table, key, stages, peer, has_failed, beside } = request;
        let [queue, peers, log_sync, disk_read] = stages.map(millis);
        let time = humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_micros(ended_at.0));
        json!({
            "time": time.to_string(), "node": node, "shard": shard, "operation": RequestKind::NAMES[*kind as usize],
            "outcome": if *has_failed { "failed" } else { "done" }, "total_ms": millis(request.took()),
            "queue_ms": queue, "peers_ms": peers, "log_sync_ms": log_sync, "disk_read_ms": disk_read, "peer": peer,
            "table": table_name(&cluster, *table), "key": String::from_utf8_lossy(key), "beside": beside,
        })
    }));
    if connection.json {
        return print_line(json!({ "requests": objects }));
    }
    let header = [
        "TIME",
        "NODE",
        "SHARD",
        "OP",
        "OUTCOME",
        "MS",
        "QUEUE",
        "PEERS",
        "LOG-SYNC",
        "DISK-READ",
        "SLOWEST-PEER",
        "TABLE",
        "KEY",
        "BESIDE",
    ];
    print_line(table_of(header, &objects))
}

//! The node's vitals in Prometheus's text format. They name no key and no table.

use std::fmt::Display;
use std::time::Duration;

use hyper::StatusCode;
use ringkv_env::Env;
use ringkv_wire::Histogram;
use ringkv_wire::message::{Admin, Answer};
use ringkv_wire::status::Health;
use ringkv_wire::vitals::{RequestKind, ShardVitals, Stage, Vitals};

use super::problem::Problem;
use super::{Response, respond};
use crate::error::unavailable;
use crate::mail::{self, ToControl};
use crate::shard::Shard;

/// Buckets end at 2 to these powers, in microseconds: from 16 µs to 8 s.
const BUCKET_POWERS: std::ops::RangeInclusive<u32> = 4..=23;

#[derive(Default)]
struct Page {
    text: String,
    family: String,
}

pub(super) async fn serve<E: Env>(shard: &Shard<E>) -> Result<Response, Problem> {
    let ask = |reply| ToControl::Admin { command: Admin::Vitals, deadline: Duration::MAX, reply };
    let Some(Answer::Vitals(vitals)) = mail::ask(&shard.env, &shard.control, ask).await else {
        return Err(unavailable("the node is stopping").into());
    };
    let mut page = Page::default();
    page.latencies(&vitals);
    shard.env.give_way().await;
    page.shards(&vitals.shards);
    page.node(&vitals);
    Ok(respond(StatusCode::OK, "text/plain; version=0.0.4", page.text.into()))
}

impl Page {
    /// A name that ends in `_total` is a counter's, and others are of gauges unless `is_histogram`.
    fn family(&mut self, name: &str, help: &str, is_histogram: bool) {
        let kind = if is_histogram {
            "histogram"
        } else if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.family = format!("ringkv_{name}");
        self.text += &format!("# HELP {0} {help}.\n# TYPE {0} {kind}\n", self.family);
    }

    /// Labels are fixed words, numbers and addresses, so none needs escaping.
    fn sample(&mut self, suffix: &str, labels: &[(&str, &dyn Display)], value: impl Display) {
        let labels =
            Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}=\"{value}\"")));
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.text += &format!("{}{suffix}{labels} {value}\n", self.family);
    }

    fn histogram(&mut self, labels: &[(&str, &dyn Display)], times: &Histogram) {
        for micros in BUCKET_POWERS.map(|power| 1 << power) {
            let end = f64::from(micros) / 1e6;
            self.sample("_bucket", &[labels, &[("le", &end)]].concat(), times.count_below(micros));
        }
        self.sample("_bucket", &[labels, &[("le", &"+Inf")]].concat(), times.count());
        self.sample("_sum", labels, times.total().as_secs_f64());
        self.sample("_count", labels, times.count());
    }

    fn latencies(&mut self, vitals: &Vitals) {
        self.family(
            "request_seconds",
            "Requests that this node coordinated, from being read to being answered",
            true,
        );
        for (index, name) in RequestKind::NAMES.iter().enumerate() {
            self.histogram(&[("operation", name)], &vitals.summed(|it| &it.requests[index]));
        }
        self.family("stage_seconds", "What those requests waited for", true);
        for (index, name) in Stage::NAMES.iter().enumerate() {
            self.histogram(&[("stage", name)], &vitals.summed(|it| &it.stages[index]));
        }
        for (name, help, times) in [
            (
                "log_sync_seconds",
                "Synced writes of the commit log",
                vitals.summed(|it| &it.engine.log_syncs),
            ),
            ("disk_read_seconds", "Reads from the disk", vitals.summed(|it| &it.engine.disk_reads)),
            (
                "core_delay_seconds",
                "How late a busy shard gets to new work",
                vitals.summed(|it| &it.delays),
            ),
        ] {
            self.family(name, help, true);
            self.histogram(&[], &times);
        }
        // No buckets, since there is one series for each pair of nodes.
        let peers = vitals.peers();
        self.family("peer_calls_total", "Calls to a peer that were timed", false);
        peers.iter().for_each(|it| self.sample("", &[("peer", &it.address)], it.calls.count()));
        self.family("peer_call_seconds_total", "The time that those calls took", false);
        peers.iter().for_each(|it| {
            self.sample("", &[("peer", &it.address)], it.calls.total().as_secs_f64())
        });
    }

    fn shards(&mut self, shards: &[ShardVitals]) {
        let mut add = |name, help, value: fn(&ShardVitals) -> f64| {
            self.family(name, help, false);
            shards
                .iter()
                .enumerate()
                .for_each(|(index, it)| self.sample("", &[("shard", &index)], value(it)));
        };
        add("requests_total", "Requests coordinated", |it| {
            it.requests.iter().map(Histogram::count).sum::<u64>() as f64
        });
        add("failures_total", "Requests that were admitted and failed", |it| it.failures as f64);
        add("overloads_total", "Requests refused for want of room", |it| it.overloads as f64);
        add("queued_bytes", "Memory held by requests in progress", |it| it.queued_bytes as f64);
        add("unsent_bytes", "Bytes waiting for sockets", |it| it.unsent_bytes as f64);
        add("cache_hits_total", "Reads of a row from memory", |it| it.engine.cache_hits as f64);
        add("cache_misses_total", "Reads of a row from the files", |it| {
            it.engine.cache_misses as f64
        });
        add("runs", "Sorted runs that a read may consult; writes slow from 26", |it| {
            it.engine.runs as f64
        });
        add("garbage_bytes", "Dead large values not yet collected", |it| {
            it.engine.garbage_bytes as f64
        });
        add("write_stall_seconds_total", "Time that commits were held back for compaction", |it| {
            it.engine.stalled.as_secs_f64()
        });
        add("damaged", "1 while rows are lost to damage", |it| it.engine.is_damaged.into());
    }

    fn node(&mut self, vitals: &Vitals) {
        let report = &vitals.report;
        for (name, help, value) in [
            (
                "epoch",
                "The last change of members, tables or tokens that this node knows",
                report.epoch.0,
            ),
            ("data_bytes", "Disk space in use", report.disk_bytes),
            ("disk_size_bytes", "The size of the file system", vitals.disk_total_bytes),
            ("disk_free_bytes", "Its free space", vitals.disk_free_bytes),
            ("disk_written_bytes_total", "Bytes written to the disk", report.disk_written_bytes),
            ("memtable_bytes", "Rows that are not flushed yet", report.memtable_bytes),
            ("sstables", "Sorted files", report.sstables),
            ("purged_rows_total", "Deleted and expired rows dropped", report.purged_rows),
            ("hint_bytes", "Writes kept for other nodes", report.hint_bytes),
            ("hints_delivered_total", "Hints that other nodes have taken", report.hints_delivered),
            (
                "repair_age_seconds",
                "Since the least recently compared slice was compared",
                vitals.repair_age.as_secs(),
            ),
            ("repair_interval_seconds", "The --repair-interval", vitals.repair_interval.as_secs()),
            (
                "repaired_rows_total",
                "Rows that repairs led here gave to a replica",
                report.repair.rows_sent,
            ),
            ("streamed_bytes_total", "Bytes taken in during moves", report.streamed_bytes),
            (
                "warnings",
                "What `ringkv status` has to say about this node",
                report.warnings.len() as u64,
            ),
        ] {
            self.family(name, help, false);
            self.sample("", &[], value);
        }
        self.family("members", "Members by their health, as this node sees them", false);
        for health in [Health::Healthy, Health::Rejoining, Health::Suspected, Health::Down] {
            self.sample(
                "",
                &[("health", &health)],
                vitals.healths.iter().filter(|it| **it == health).count(),
            );
        }
    }
}

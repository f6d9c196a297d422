//! `status`.

use std::time::Duration;

use bytesize::ByteSize;
use ringkv_client::{Health, NodeReport, NodeStatus, Placement, Status, printable};
use serde_json::{Value, json};

use crate::arguments::Connection;
use crate::output::{Outcome, columns, extend, print_line};
use crate::table::tables_json;

pub(crate) fn status(connection: &Connection) -> Outcome {
    let status = connection.client()?.status()?;
    if connection.json { print_line(to_json(&status)) } else { print_line(to_text(&status)) }
}

/// The cluster's, then any that a node gives and the cluster's do not already hold.
fn warnings(status: &Status) -> Vec<String> {
    let mut warnings = status.warnings.clone();
    for node in &status.nodes {
        let own = node.report.iter().flat_map(|report| &report.warnings);
        let new = own.filter(|own| !status.warnings.iter().any(|known| known.contains(*own)));
        warnings.extend(new.map(|warning| format!("{}: {warning}", node.address)));
    }
    warnings
}

fn placement(status: &Status, node: &NodeStatus) -> Placement {
    status.cluster.member(node.id).map(|member| member.placement.clone()).unwrap_or_default()
}

fn to_json(status: &Status) -> Value {
    let node = |node: &NodeStatus| {
        let Placement { datacenter, rack, weight } = placement(status, node);
        let mut object = json!({
            "id": node.id.to_string(),
            "address": node.address,
            "health": node.health,
            "ownership": node.ownership,
            "datacenter": datacenter,
            "rack": rack,
            "weight": weight.get(),
            "can_stop": node.can_stop,
        });
        extend(&mut object, json!(node.report));
        object
    };
    json!({
        "cluster": status.cluster.id.to_string(),
        "epoch": status.cluster.epoch,
        "nodes": status.nodes.iter().map(node).collect::<Value>(),
        "tables": tables_json(&status.cluster.tables),
        "moves": moves_json(status),
        "throttle_bytes_per_second": status.cluster.throttle,
        "warnings": warnings(status),
    })
}

/// Of the moves under way, over the nodes that answer: the percentage done and the seconds left.
fn move_figures(status: &Status) -> (u64, Option<u64>) {
    let parts = || status.nodes.iter().filter_map(|node| node.report.as_ref()?.moving.as_ref());
    let (done, all) =
        parts().fold((0, 0), |sum, part| (sum.0 + part.slices_done, sum.1 + part.slices));
    let times: Option<Vec<_>> = parts()
        .filter(|part| part.slices_done < part.slices)
        .map(|part| part.seconds_left)
        .collect();
    ((100 * done).checked_div(all).unwrap_or(0), times.and_then(|times| times.into_iter().max()))
}

pub(crate) fn move_progress(status: &Status) -> String {
    if status.cluster.moving.is_empty() {
        return "queued".into();
    }
    let (percent, seconds_left) = move_figures(status);
    let left = seconds_left.map(|left| {
        format!(", about {} left", humantime::format_duration(Duration::from_secs(left)))
    });
    let held_up = status.nodes.iter().find_map(|node| {
        let cause = node.report.as_ref()?.moving.as_ref()?.waiting_for.as_ref()?;
        Some(format!("; {} is held up: {cause}", node.address))
    });
    let is_missed = |node: &&NodeStatus| node.is_awaited && node.report.is_none();
    let absent = status.nodes.iter().find(is_missed).map(|node| {
        format!("; it waits for {}, so bring that node back or remove it", node.address)
    });
    format!("{percent}% done{}", held_up.or(absent).or(left).unwrap_or_default())
}

fn moves_json(status: &Status) -> Value {
    let (cluster, (percent, seconds_left)) = (&status.cluster, move_figures(status));
    let moving = cluster.moving.iter().map(|step| {
        json!({ "move": cluster.describe(step), "state": "moving", "percent": percent, "seconds_left": seconds_left })
    });
    moving
        .chain(
            cluster
                .queued
                .iter()
                .map(|step| json!({ "move": cluster.describe(step), "state": "queued" })),
        )
        .collect()
}

fn to_text(status: &Status) -> String {
    let rows = status.nodes.iter().map(|node| {
        let Placement { datacenter, rack, weight } = placement(status, node);
        let figure =
            |show: fn(&NodeReport) -> String| node.report.as_ref().map_or("-".into(), show);
        [
            node.address.to_string(),
            node.id.to_string(),
            node.health.to_string(),
            node.ownership.to_string(),
            datacenter.to_string(),
            rack.map_or("-".into(), |rack| printable(&rack.to_string())),
            weight.get().to_string(),
            if node.can_stop { "yes" } else { "no" }.into(),
            figure(|report| report.shards.to_string()),
            figure(|report| ByteSize(report.disk_bytes).to_string()),
            figure(|report| ByteSize(report.memtable_bytes).to_string()),
            figure(|report| report.sstables.to_string()),
            figure(|report| ByteSize(report.hint_bytes).to_string()),
            figure(|report| {
                let percent = (100 * report.repair_slices_done).checked_div(report.repair_slices);
                percent.map_or("idle".into(), |percent| format!("{percent}%"))
            }),
        ]
    });
    let header = [
        "ADDRESS",
        "ID",
        "HEALTH",
        "OWNERSHIP",
        "DC",
        "RACK",
        "WEIGHT",
        "CAN-STOP",
        "SHARDS",
        "DISK",
        "MEMTABLES",
        "SSTABLES",
        "HINTS",
        "REPAIR",
    ];
    let healthy = status.nodes.iter().filter(|node| node.health == Health::Healthy).count();
    let mut text = format!(
        "cluster {}, epoch {}: {healthy} of {} nodes healthy\n\n{}",
        status.cluster.id,
        status.cluster.epoch,
        status.nodes.len(),
        columns(header, rows),
    );
    let cluster = &status.cluster;
    if !cluster.moving.is_empty() {
        let moving =
            Vec::from_iter(cluster.moving.iter().map(|step| cluster.describe(step))).join(" and ");
        text += &format!("\n\nunder way: {moving}: {}", printable(&move_progress(status)));
        text += &format!("\nthe throttle is {}", throttle_text(cluster.throttle));
    }
    for (index, step) in cluster.queued.iter().enumerate() {
        text +=
            &format!("{}\nqueued: {}", if index == 0 { "\n" } else { "" }, cluster.describe(step));
    }
    for (index, warning) in warnings(status).iter().enumerate() {
        text += if index == 0 { "\n\nwarning: " } else { "\nwarning: " };
        text += &printable(warning);
    }
    text
}

pub(crate) fn throttle_text(limit: Option<u64>) -> String {
    limit.map_or("off".into(), |limit| format!("{} a second for each shard", ByteSize(limit)))
}

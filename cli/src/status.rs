//! `status`.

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
        let Placement { rack, weight } = placement(status, node);
        let mut object = json!({
            "id": node.id.to_string(),
            "address": node.address,
            "health": node.health,
            "ownership": node.ownership,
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
        "warnings": warnings(status),
    })
}

fn to_text(status: &Status) -> String {
    let rows = status.nodes.iter().map(|node| {
        let Placement { rack, weight } = placement(status, node);
        let figure =
            |show: fn(&NodeReport) -> String| node.report.as_ref().map_or("-".into(), show);
        [
            node.address.to_string(),
            node.id.to_string(),
            node.health.to_string(),
            node.ownership.to_string(),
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
    for (index, warning) in warnings(status).iter().enumerate() {
        text += if index == 0 { "\n\nwarning: " } else { "\nwarning: " };
        text += &printable(warning);
    }
    text
}

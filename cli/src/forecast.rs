//! `--dry-run`: what a change would move, worked out here from `status`.

use std::net::SocketAddr;
use std::process::ExitCode;

use bytesize::ByteSize;
use ringkv_client::blocking::Client;
use ringkv_client::{
    Cluster, ConnectOptions, Credential, Credentials, Error, Member, Shift, Status, TableId,
    shares_at_risk, shifts,
};
use serde_json::{Value, json};

use crate::output::{Failure, Outcome, columns, print_line};

/// For `ringkv serve --dry-run`. `admit` adds the joiner, given the member at `address`.
pub fn preview_join(
    address: SocketAddr,
    token_and_ca: Option<(Credential, String)>,
    admit: impl FnOnce(&mut Cluster, &Member) -> Result<(), String>,
) -> ExitCode {
    let preview = || {
        let credentials =
            token_and_ca.map(|(token, ca)| Credentials::new(token.reveal(), ca.as_bytes()));
        let options = ConnectOptions {
            credentials: credentials.transpose()?.unwrap_or_default(),
            datacenter: None,
        };
        let status = Client::with_options(&address.to_string(), options)?.status()?;
        let (members, mut after) = (&status.cluster.members, status.cluster.clone());
        let contact =
            members.iter().find(|member| member.address == address).unwrap_or(&members[0]);
        admit(&mut after, contact).map_err(Error::invalid)?;
        print(&status, &after, None, false)
    };
    preview().map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

/// What the removals of `after` may lose, as sentences.
pub(crate) fn risks(status: &Status, after: &Cluster) -> Vec<String> {
    let shares = shares_at_risk(after).into_iter().filter(|(_, share)| *share > 0.0);
    let mut risks = Vec::from_iter(shares.map(|(table, share)| {
        format!(
            "acknowledged writes may be lost in {} of the keys of table {}",
            percent(share),
            table.spec.name
        )
    }));
    let voters =
        status.nodes.iter().filter(|node| status.cluster.full_members().any(|it| it.id == node.id));
    let silent = Vec::from_iter(
        voters.clone().filter(|node| node.report.is_none()).map(|node| node.address.to_string()),
    );
    if 2 * silent.len() >= voters.count() {
        risks.push(format!(
            "no majority answers, so --force undoes whatever {} decided after epoch {}: tables made since are dropped, and rows moved since are lost; start first any of them that still has its disk",
            silent.join(", "), status.cluster.epoch
        ));
    }
    risks
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// The bytes that one copy of the whole ring takes, going by the nodes that answer.
fn ring_bytes(status: &Status, shifts: &[Shift]) -> f64 {
    let measured = shifts.iter().filter_map(|shift| {
        let report = status.nodes.iter().find(|node| node.id == shift.node.id)?.report.as_ref()?;
        Some((report.disk_bytes as f64, shift.holds))
    });
    let (bytes, share) = measured.fold((0.0, 0.0), |sum, node| (sum.0 + node.0, sum.1 + node.1));
    if share > 0.0 { bytes / share } else { 0.0 }
}

/// A single table's size is not known, so its forecast has no bytes.
pub(crate) fn print(
    status: &Status,
    after: &Cluster,
    table: Option<TableId>,
    is_json: bool,
) -> Outcome {
    let (shifts, risks) = (shifts(&status.cluster, after, table), risks(status, after));
    let ring_bytes = table.is_none().then(|| ring_bytes(status, &shifts));
    let bytes = |share: f64| ring_bytes.map(|bytes| (bytes * share) as u64);
    if is_json {
        let node = |Shift { node, holds, gains, loses }: &Shift| {
            json!({
                "id": node.id.to_string(), "address": node.address, "holds": holds, "gains": gains, "loses": loses,
                "gains_bytes": bytes(*gains), "loses_bytes": bytes(*loses),
            })
        };
        return print_line(
            json!({ "nodes": shifts.iter().map(node).collect::<Value>(), "warnings": risks }),
        );
    }
    let show = |share: f64| match bytes(share) {
        _ if share == 0.0 => "-".into(),
        Some(bytes) => format!("{} ({})", percent(share), ByteSize(bytes)),
        None => percent(share),
    };
    let rows = shifts
        .iter()
        .map(|it| [it.node.address.to_string(), show(it.holds), show(it.gains), show(it.loses)]);
    let moving = match shifts.iter().map(|shift| shift.gains).sum() {
        0.0 => "nothing would be copied".into(),
        share => format!("{} of the keys would be copied", show(share)),
    };
    let warnings = String::from_iter(risks.iter().map(|risk| format!("\nwarning: {risk}")));
    let table = columns(["ADDRESS", "HOLDS", "GAINS", "LOSES"], rows);
    print_line(format_args!("{table}\n\nnothing was changed; {moving}{warnings}"))
}

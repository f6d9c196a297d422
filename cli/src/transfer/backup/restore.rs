//! `restore`. Nothing is written until the whole backup and the cluster's tables have been checked.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringkv_client::blocking::Client;
use ringkv_client::core::{Output, Request};
use ringkv_client::{Cluster, Error, ErrorKind, Level, PageOptions, Replication, TableSpec};
use serde_json::json;

use super::files::{Manifest, Part};
use super::{Contents, POISONED, Share, in_parallel, verify};
use crate::arguments::Connection;
use crate::output::{Outcome, note, print_line};
use crate::transfer::{Progress, Transfer, run_wave};

const WAVE_ROWS_MAX: usize = 512;

#[derive(Debug, clap::Args)]
pub struct Restore {
    /// A backup's directory on this machine
    dir: PathBuf,
    /// Allow tables that hold rows. Newer versions stay, and rows whose deletes were purged return
    #[arg(long)]
    merge: bool,
    /// Do one of several machines' shares. Each needs the whole backup
    #[arg(long, value_name = "I/N", default_value = "1/1")]
    share: Share,
    #[command(flatten)]
    transfer: Transfer,
    #[command(flatten)]
    connection: Connection,
}

pub(crate) fn restore(Restore { dir, merge, share, transfer, connection }: &Restore) -> Outcome {
    let manifest = Manifest::load(dir)?;
    let Contents { as_of, has_all_replicas, .. } =
        verify(dir, &manifest, &Vec::from_iter(manifest.all_parts()))?;
    let client = connection.client()?;
    let status = client.status()?;
    if let Some(node) = status.nodes.iter().find(|node| node.report.is_none()) {
        return Err(Error::new(
            ErrorKind::Refused,
            format!("a restore needs every node, and {} does not answer", node.address),
        )
        .into());
    }
    let (cluster, mut parts) = (&status.cluster, share.parts(&manifest));
    let job = format!("restore {} {as_of} {share:?} into {}", manifest.cluster, cluster.id);
    let finished: Option<BTreeSet<String>> = transfer.load(&job)?;
    let plan = |table: &ringkv_client::Table| plan_table(cluster, &table.spec).transpose();
    let missing = manifest.tables.iter().filter_map(plan).collect::<Result<Vec<_>, _>>()?;
    if !merge && finished.is_none() {
        let exists = |part: &&Part<'_>| cluster.table_named(&part.table.spec.name).is_ok();
        parts.iter().filter(exists).try_for_each(|&part| require_empty(&client, part))?;
    }

    let finished = finished.unwrap_or_default();
    transfer.save(&job, &finished, [].iter())?;
    for spec in &missing {
        // Another share may have been quicker.
        client.create_table(spec).or_else(|error| {
            match plan_table(&client.status()?.cluster, spec)? {
                None => Ok(()),
                Some(_) => Err(error),
            }
        })?;
    }
    // A table may have been dropped since the checkpoint, and its parts with it.
    let (cluster, outdone) = (client.status()?.cluster, AtomicU64::new(0));
    let step = |part: Part<'_>| {
        format!(
            "{} into {:?}",
            part.name(),
            cluster.table_named(&part.table.spec.name).map(|it| it.id)
        )
    };
    parts.retain(|&part| !finished.contains(&step(part)));
    if !finished.is_empty() {
        note(format_args!("resuming, so the rows that are restored already are not counted"));
    }
    let (finished, wave_rows) = (Mutex::new(finished), transfer.wave_rows(WAVE_ROWS_MAX));
    let restored =
        in_parallel(&parts, Progress::new("restoring", transfer.rate, 0), |part, advance| {
            let table = &part.table.spec.name;
            part.read(dir, |rows| {
                rows.chunks(wave_rows).try_for_each(|wave| {
                    let requests =
                        Vec::from_iter(wave.iter().map(|row| Request::Restore { table, row }));
                    let outputs = run_wave(&client, &requests, true)?;
                    outdone.fetch_add(
                        outputs.iter().filter(|it| **it == Output::Done).count() as u64,
                        Relaxed,
                    );
                    advance(wave.len());
                    Ok(())
                })
            })?;
            let mut finished = finished.lock().expect(POISONED);
            finished.insert(step(part));
            transfer.save(&job, &*finished, [].iter())
        });
    let advice = "the restore is unfinished; run it again with its --checkpoint, or with --merge";
    let rows =
        restored.map_err(|error| Error::new(ErrorKind::Unknown, format!("{error}; {advice}")))?;
    transfer.forget();
    let (rows, outdone) = (rows - outdone.load(Relaxed), outdone.load(Relaxed));
    if outdone > 0 {
        note(format_args!(
            "warning: {outdone} rows were left as they are here, newer or deleted; to get the backup's, restore into a new cluster"
        ));
    }
    match connection.json {
        true => print_line(
            json!({ "outcome": "done", "rows": rows, "superseded": outdone, "as_of": as_of, "all_replicas": has_all_replicas }),
        ),
        false => print_line(format_args!("restored {rows} rows, as of {as_of}")),
    }
}

/// The table to create, if there is none of that name.
fn plan_table(cluster: &Cluster, saved: &TableSpec) -> Result<Option<TableSpec>, Error> {
    let most = saved.replicas.counts().iter().map(|it| it.1).max().unwrap_or(1);
    let elsewhere = TableSpec { replicas: Replication::Each(most), ..saved.clone() };
    let wanted = cluster.resolve(saved).or_else(|_| cluster.resolve(&elsewhere));
    let name = &saved.name;
    let Ok(table) = cluster.table_named(name) else {
        return wanted.map(Some).map_err(|cause| {
            Error::invalid(format!("table {name}: {cause}; create it first, as it should be here"))
        });
    };
    if table.spec.conflicts != saved.conflicts {
        return Err(Error::invalid(format!(
            "{name} is a {} table here, and a {} table in the backup; drop it first",
            table.spec.conflicts, saved.conflicts
        )));
    }
    if wanted.as_ref() != Ok(&table.spec) {
        note(format_args!(
            "warning: table {name} keeps its settings here, which are not those of the backup"
        ));
    }
    Ok(None)
}

fn require_empty(client: &Client, part: Part<'_>) -> Result<(), Error> {
    let table = &part.table.spec.name;
    let page = client.page(
        part.rows(),
        PageOptions { table, level: Some(Level::All), limit: 1, cursor: None },
    )?;
    match page.entries.is_empty() {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "table {table} holds rows; restore into a new cluster, or add --merge, which also finishes a restore that was interrupted"
        ))),
    }
}

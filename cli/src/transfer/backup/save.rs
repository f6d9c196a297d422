//! `backup`.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use ringkv_client::blocking::Client;
use ringkv_client::core::{Output, Request};
use ringkv_client::limits::PAGE_ROWS_MAX;
use ringkv_client::system::Clocks;
use ringkv_client::{Cluster, Entry, Error, Level, PageOptions, Timestamp, encode_rows};
use serde_json::json;

use super::files::{Coverage, Manifest, PARTS_MAX, Part};
use super::{Contents, Share, in_parallel, verify};
use crate::arguments::Connection;
use crate::output::{Outcome, print_line};
use crate::transfer::{Progress, in_file, run_wave};

#[derive(Debug, clap::Args)]
pub struct Backup {
    /// A new directory on this machine, or one with an unfinished backup to go on with
    dir: PathBuf,
    /// Only check the backup that is there. It needs no cluster
    #[arg(long, conflicts_with_all = ["share", "rate", "parts"])]
    verify: bool,
    /// Do one of several machines' shares. Their directories, copied together, are the backup
    #[arg(long, value_name = "I/N", default_value = "1/1")]
    share: Share,
    /// The files for each table, and so the steps in which it resumes and is shared out
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=i64::from(PARTS_MAX)))]
    parts: u32,
    /// At most this many rows a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    #[command(flatten)]
    connection: Connection,
}

pub(crate) fn backup(arguments: &Backup) -> Outcome {
    let Backup { dir, share, connection, .. } = arguments;
    let manifest = if arguments.verify { Manifest::load(dir)? } else { save(arguments)? };
    let Contents { rows, as_of, has_all_replicas } =
        verify(dir, &manifest, &share.parts(&manifest))?;
    let tables = manifest.tables.len();
    match connection.json {
        true => print_line(
            json!({ "outcome": "done", "tables": tables, "rows": rows, "as_of": as_of, "all_replicas": has_all_replicas }),
        ),
        false if share.of > 1 => print_line(format_args!(
            "share {}/{} is sound: {rows} rows as of {as_of}",
            share.number, share.of
        )),
        false => print_line(format_args!(
            "the backup is sound: {rows} rows in {tables} table(s), as of {as_of}"
        )),
    }
}

fn save(Backup { dir, share, parts, rate, connection, .. }: &Backup) -> Result<Manifest, Error> {
    let client = connection.client()?;
    let (began, status) = (Clocks::start().now().wall, client.status()?);
    let manifest = begin(dir, &status.cluster, began, *parts)?;
    if share.of > manifest.parts {
        return Err(Error::invalid(format!(
            "{} parts do not go into {} shares; give more --parts",
            manifest.parts, share.of
        )));
    }
    let mut left = share.parts(&manifest);
    left.retain(|part| !part.path(dir).exists());
    if left.is_empty() {
        return Err(Error::invalid(format!(
            "{dir:?} already holds this backup, finished; name a new directory, or check it with --verify"
        )));
    }
    let level = if status.nodes.iter().all(|node| node.report.is_some()) {
        Level::All
    } else {
        Level::EachQuorum
    };
    let options = PageOptions {
        level: Some(level),
        limit: rate.map_or(PAGE_ROWS_MAX, |rate| rate.div_ceil(10)),
        ..Default::default()
    };
    let saved = in_parallel(&left, Progress::new("backing up", *rate, 0), |part, advance| {
        save_part(&client, dir, part, options, advance)
    });
    saved
        .map_err(|error| Error::new(error.kind(), format!("the backup is unfinished: {error}")))?;
    Ok(manifest)
}

fn begin(dir: &Path, cluster: &Cluster, began: Timestamp, parts: u32) -> Result<Manifest, Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(in_file(dir))?;
    if !Manifest::is_in(dir) {
        let mut names = dir.read_dir().map_err(in_file(dir))?.flatten().map(|entry| entry.path());
        if names.any(|path| path.extension().is_some_and(|it| it == "rows")) {
            return Err(Error::invalid(format!(
                "{dir:?} holds parts of another backup; name a new directory"
            )));
        }
        Manifest::of(cluster, began, parts).store(dir)?;
    }
    let manifest = Manifest::load(dir)?;
    require_tables(&manifest, cluster).map(|()| manifest)
}

fn require_tables(manifest: &Manifest, cluster: &Cluster) -> Result<(), Error> {
    match manifest.tables.iter().find(|table| cluster.table(table.id).is_none()) {
        _ if manifest.cluster != cluster.id.to_string() => {
            Err(Error::invalid("that directory holds a backup of another cluster; name a new one"))
        }
        Some(table) => Err(Error::invalid(format!(
            "table {} was dropped after this backup began; start again in a new directory",
            table.spec.name
        ))),
        None => Ok(()),
    }
}

fn save_part(
    client: &Client,
    dir: &Path,
    part: Part<'_>,
    options: PageOptions<'_>,
    advance: &dyn Fn(usize),
) -> Result<(), Error> {
    let coverage = Coverage {
        until: Clocks::start().now().wall,
        has_all_replicas: options.level == Some(Level::All),
    };
    let mut file = part.create(dir, coverage).map_err(in_file(dir))?;
    let mut cursor = None;
    loop {
        let options =
            PageOptions { table: &part.table.spec.name, cursor: cursor.as_ref(), ..options };
        let output =
            run_wave(client, &[Request::Page { rows: part.rows(), options }], true)?.remove(0);
        let Output::Page(page) = output else { unreachable!("a scan gives a page") };
        if !page.entries.is_empty() {
            file.add(&encode_rows(page.entries.iter().map(Entry::row))).map_err(in_file(dir))?;
        }
        advance(page.entries.len());
        cursor = page.cursor;
        if cursor.is_none() {
            // Tables are read by name, and this one may have been dropped and made again.
            require_tables(part.manifest, &*client.cluster()?)?;
            return file.finish(dir, part).map_err(in_file(dir));
        }
    }
}

//! `import`: one thread reads the file into waves, while another stores the wave before.
//!
//! A wave has each key once and ends before the next begins, so a key's last row in the file wins.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};

use ringkv_client::blocking::Client;
use ringkv_client::core::Request;
use ringkv_client::json::{self, Record};
use ringkv_client::{Change, Conflicts, Error, WriteOptions, printable};
use serde_json::json;

use super::columns::Columns;
use super::repeats::{self, KeyHash};
use super::{Progress, Transfer, in_file, reopen, run_wave, source};
use crate::arguments::Place;
use crate::output::{Outcome, invalid, note, print_receipt};
use crate::writes::terms_of;

const WAVE_ROWS_MAX: usize = 4096;
const WAVE_BYTES_MAX: usize = 4 << 20;
const REJECTS_SHOWN_MAX: u64 = 3;

#[derive(Debug, clap::Args)]
pub struct Import {
    /// CSV or JSON Lines; - is standard input
    file: PathBuf,
    #[command(flatten)]
    columns: Columns,
    /// Where rejected rows go, with line and reason [default: FILE.rejected.jsonl]
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    #[command(flatten)]
    transfer: Transfer,
    #[command(flatten)]
    place: Place,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Position {
    read: u64,
    rejected: u64,
    rejects_bytes: u64,
    hashes_bytes: u64,
}

#[derive(Default)]
struct Wave {
    /// With the change that makes a counter or a set what the record says.
    rows: BTreeMap<KeyHash, (Record, Change)>,
    rejects: Vec<(u64, String, String)>,
    read: usize,
    bytes: usize,
}

pub(crate) fn import(arguments: &Import) -> Outcome {
    let Import { file, columns, transfer, place, .. } = arguments;
    let (input, identity): (Box<dyn Read + Send>, _) = match file == Path::new("-") {
        true => (Box::new(io::stdin()), None),
        false => {
            let opened = File::open(file).map_err(in_file(file))?;
            let identity = opened.metadata().ok().map(|it| (it.len(), it.modified().ok()));
            (Box::new(opened), identity)
        }
    };
    let client = place.connection.client()?;
    let cluster = client.cluster()?;
    let table = cluster.table_named(&place.table).map_err(invalid)?;
    let job = format!("import {} {} {identity:?} {columns:?}", cluster.id, table.id);
    let position: Position = transfer.load(&job)?;

    let (sender, waves) = mpsc::sync_channel(1);
    let (columns, conflicts, skip, size) =
        (columns.clone(), table.spec.conflicts, position.read, transfer.wave_rows(WAVE_ROWS_MAX));
    // It is not waited for after an error, since it may be waiting for input.
    let reader =
        std::thread::spawn(move || gather(input, &columns, conflicts, (skip, size), &sender));
    let mut importer = Importer::new(arguments, &client, conflicts, position)?;
    let mut progress = Progress::new("importing", transfer, skip);
    for wave in waves {
        importer.store(&wave).inspect_err(|_| {
            note(format_args!("the import stopped after {} rows", importer.position.read))
        })?;
        transfer.save(
            &job,
            &importer.position,
            importer.rejects.iter().chain([&importer.hashes]),
        )?;
        progress.advance(wave.read as u64);
    }
    drop(progress);
    reader.join().expect("the reader does not panic").map_err(in_file(file))?;
    importer.finish()
}

fn gather(
    input: impl Read,
    columns: &Columns,
    conflicts: Conflicts,
    (mut skip, size): (u64, usize),
    waves: &SyncSender<Wave>,
) -> io::Result<()> {
    let mut wave = Wave::default();
    let read = source::read(input, columns, |line| {
        if skip > 0 {
            skip -= 1;
            return true;
        }
        wave.read += 1;
        match line.record.and_then(|record| with_change(record, conflicts)) {
            Ok((record, change)) => {
                wave.bytes += record.values.iter().map(|value| value.0.len()).sum::<usize>();
                wave.rows.insert(repeats::hash(&record.key, &record.sort), (record, change));
            }
            Err((reason, text)) => {
                wave.bytes += text.len();
                wave.rejects.push((line.number, reason, text));
            }
        }
        wave.read < size && wave.bytes < WAVE_BYTES_MAX
            || waves.send(std::mem::take(&mut wave)).is_ok()
    });
    _ = waves.send(wave);
    read
}

fn with_change(record: Record, conflicts: Conflicts) -> Result<(Record, Change), (String, String)> {
    let text = || String::from_utf8_lossy(record.values.first().map_or(&[][..], |value| &value.0));
    let change = match conflicts {
        _ if record.values.is_empty() => Err("it has no value".into()),
        _ if record.values.len() > 1 && conflicts != Conflicts::Siblings => {
            Err(format!("it has siblings, and this is a {conflicts} table"))
        }
        Conflicts::Lww | Conflicts::Siblings => Ok(Change::Row),
        Conflicts::Counter => text()
            .parse()
            .map(Change::Increment)
            .map_err(|_| "a counter's value is a 64-bit whole number".into()),
        Conflicts::Set => serde_json::from_str(&text())
            .map_err(|_| "a set's value is a JSON array".into())
            .and_then(json::members)
            .map(|add| Change::Members { add, remove: Vec::new() }),
    };
    match change {
        Ok(change) => Ok((record, change)),
        Err(reason) => Err((reason, text().into())),
    }
}

struct Importer<'a> {
    arguments: &'a Import,
    client: &'a Client,
    conflicts: Conflicts,
    position: Position,
    hashes: File,
    hashes_path: Option<PathBuf>,
    /// Made for the first rejected row.
    rejects: Option<File>,
    rejects_path: PathBuf,
}

impl<'a> Importer<'a> {
    fn new(
        arguments: &'a Import,
        client: &'a Client,
        conflicts: Conflicts,
        position: Position,
    ) -> Result<Self, Error> {
        let hashes_path =
            arguments.transfer.checkpoint.as_ref().map(|path| path.with_added_extension("keys"));
        let hashes = match &hashes_path {
            Some(path) => reopen(path, position.hashes_bytes)?,
            None => tempfile::tempfile().map_err(in_file(&std::env::temp_dir()))?,
        };
        let input =
            if arguments.file == Path::new("-") { Path::new("stdin") } else { &arguments.file };
        let rejects_path =
            arguments.rejects.clone().unwrap_or(input.with_added_extension("rejected.jsonl"));
        Ok(Self {
            arguments,
            client,
            conflicts,
            position,
            hashes,
            hashes_path,
            rejects: None,
            rejects_path,
        })
    }

    /// In a table other than `lww` a row is deleted first, so that storing it again gives the same.
    fn store(&mut self, wave: &Wave) -> Result<(), Error> {
        let (Place { table, consistency, .. }, is_lww) =
            (&self.arguments.place, self.conflicts == Conflicts::Lww);
        let rows: Vec<_> =
            wave.rows.values().map(|(record, change)| (record, change, terms_of(record))).collect();
        let options = WriteOptions { table, level: *consistency, ..Default::default() };
        let deletes = rows.iter().filter(|_| !is_lww).map(|(Record { key, sort, .. }, ..)| {
            Request::Delete { key, options: WriteOptions { sort, ..options } }
        });
        run_wave(self.client, &Vec::from_iter(deletes), false)?;
        for sibling in 0..rows.iter().map(|row| row.0.values.len()).max().unwrap_or(0) {
            let writes =
                rows.iter().filter_map(|(Record { key, sort, values, .. }, change, index)| {
                    let (value, expires_at) = values.get(sibling)?;
                    let options = WriteOptions { sort, index, expires_at: *expires_at, ..options };
                    Some(if **change == Change::Row {
                        Request::Put { key, value, options }
                    } else {
                        Request::Update { key, change, options }
                    })
                });
            run_wave(self.client, &Vec::from_iter(writes), is_lww)?;
        }

        let hashes: Vec<_> = wave.rows.keys().copied().collect();
        self.hashes
            .write_all(hashes.as_flattened())
            .map_err(|error| invalid(format!("cannot keep count of the keys: {error}")))?;
        self.position.hashes_bytes += hashes.as_flattened().len() as u64;
        wave.rejects
            .iter()
            .try_for_each(|(line, reason, text)| self.reject(*line, reason, text))?;
        self.position.read += wave.read as u64;
        Ok(())
    }

    fn reject(&mut self, line: u64, reason: &str, text: &str) -> Result<(), Error> {
        if self.position.rejected < REJECTS_SHOWN_MAX {
            note(format_args!("line {line} is rejected: {}", printable(reason)));
        }
        let advise = |error: Error| {
            invalid(format!("{error}; name another file for rejected rows with --rejects"))
        };
        let file = match &mut self.rejects {
            Some(file) => file,
            none => none
                .insert(reopen(&self.rejects_path, self.position.rejects_bytes).map_err(advise)?),
        };
        let entry = format!("{}\n", json!({ "line": line, "reason": reason, "text": text }));
        file.write_all(entry.as_bytes()).map_err(in_file(&self.rejects_path))?;
        self.position.rejected += 1;
        self.position.rejects_bytes += entry.len() as u64;
        Ok(())
    }

    fn finish(self) -> Outcome {
        let Position { read, rejected, .. } = self.position;
        let stored =
            repeats::count_distinct(&self.hashes).map_err(in_file(&std::env::temp_dir()))?;
        let repeated = read - rejected - stored;
        self.arguments.transfer.forget();
        self.hashes_path.iter().for_each(|path| _ = std::fs::remove_file(path));
        match self.arguments.place.connection.json {
            true => print_receipt(
                json!({ "read": read, "stored": stored, "rejected": rejected, "repeated": repeated }),
            ),
            false => print_receipt(format_args!(
                "read {read} rows: stored {stored}, rejected {rejected}, repeated keys {repeated}"
            )),
        }
        match rejected {
            0 => Ok(()),
            _ => Err(invalid(format!(
                "{rejected} rows were rejected; their lines and reasons are in {:?}",
                self.rejects_path
            ))
            .into()),
        }
    }
}

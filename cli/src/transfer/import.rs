//! `import`: one thread reads the file into waves, while another stores the wave before.
//!
//! A wave has each key once and ends before the next begins, so a key's last row in the file wins.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};

use ringkv_client::blocking::Client;
use ringkv_client::json::Record;
use ringkv_client::{Conflicts, Error, printable};
use serde_json::json;

use super::columns::Columns;
use super::repeats::{self, KeyHash};
use super::store::{self, Content};
use super::{Progress, Transfer, in_file, reopen, source};
use crate::arguments::Place;
use crate::output::{Outcome, note, print_receipt};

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
    rows: BTreeMap<KeyHash, (Record, Content)>,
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
    let table = cluster.table_named(&place.table).map_err(Error::invalid)?;
    if !columns.index.is_empty() {
        table.spec.conflicts.require_indexes().map_err(Error::invalid)?;
    }
    let job = format!("import {} {} {identity:?} {columns:?}", cluster.id, table.id);
    let position: Position = transfer.load(&job)?;

    let (sender, waves) = mpsc::sync_channel(1);
    let (columns, conflicts, skip, size) =
        (columns.clone(), table.spec.conflicts, position.read, transfer.wave_rows(WAVE_ROWS_MAX));
    // It is not waited for after an error, since it may be waiting for input.
    let reader =
        std::thread::spawn(move || gather(input, &columns, conflicts, (skip, size), &sender));
    let mut importer = Importer::new(arguments, &client, conflicts, position)?;
    let mut progress = Progress::new("importing", transfer.rate, skip);
    for wave in waves {
        importer.store(&wave).inspect_err(|_| {
            note(format_args!(
                "the import stopped after {} rows; running it again is safe",
                importer.position.read
            ))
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
        match line.record.and_then(|record| with_content(record, conflicts)) {
            Ok((record, content)) => {
                wave.bytes += record.values.iter().map(|value| value.0.len()).sum::<usize>();
                wave.rows.insert(repeats::hash(&record.key, &record.sort), (record, content));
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

fn with_content(
    record: Record,
    conflicts: Conflicts,
) -> Result<(Record, Content), (String, String)> {
    match Content::of(&record, conflicts) {
        Ok(content) => Ok((record, content)),
        Err(reason) => {
            let value = record.values.first().map_or(&[][..], |value| &value.0);
            Err((reason, String::from_utf8_lossy(value).into()))
        }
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
    unused_indexes: Vec<&'a str>,
    /// The first key or term from a column that has spaces around it.
    padded: Option<String>,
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
        let inode = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let source = if input == arguments.file { input } else { Path::new("/dev/stdin") };
        if rejects_path.is_file() && inode(&rejects_path) == inode(source) {
            return Err(Error::invalid("--rejects names the input, which it would overwrite"));
        }
        let indexes = arguments.columns.index.iter().filter(|_| position.read == 0);
        Ok(Self {
            unused_indexes: indexes.map(String::as_str).collect(),
            padded: None,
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

    fn store(&mut self, wave: &Wave) -> Result<(), Error> {
        let rows: Vec<_> = wave.rows.values().collect();
        store::store(self.client, &self.arguments.place, self.conflicts, &rows)?;
        let has_term = |name| rows.iter().flat_map(|row| &row.0.terms).any(|term| term.0 == name);
        self.unused_indexes.retain(|&name| !has_term(name));
        if self.padded.is_none() && self.arguments.columns.key.is_some() {
            let terms = rows.iter().flat_map(|row| &row.0.terms).map(|term| &term.1);
            let mut cells = rows.iter().map(|row| &row.0.key).chain(terms);
            let padded = cells.find(|cell| cell.trim_ascii() != &cell[..]);
            self.padded = padded.map(|cell| String::from_utf8_lossy(cell).into());
        }

        let hashes: Vec<_> = wave.rows.keys().copied().collect();
        self.hashes
            .write_all(hashes.as_flattened())
            .map_err(|error| Error::invalid(format!("cannot keep count of the keys: {error}")))?;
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
            Error::invalid(format!("{error}; name another file for rejected rows with --rejects"))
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
        for name in self.unused_indexes.iter().filter(|_| stored > 0) {
            note(format_args!("no row had a term for the index {name:?}; check its spelling"));
        }
        if let Some(cell) = &self.padded {
            note(format_args!(
                "warning: keys or terms such as {cell:?} have spaces around them, and are found only with those"
            ));
        }
        if repeated > 0 && self.arguments.columns.key.is_some() {
            note(format_args!(
                "warning: of rows with the same key and sort key only the last was stored; to keep all, give --sort columns that tell them apart"
            ));
        }
        // Those of an earlier run would pass for this one's.
        if rejected == 0 && self.arguments.rejects.is_none() {
            _ = std::fs::remove_file(&self.rejects_path);
        }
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
            _ => Err(Error::invalid(format!(
                "rows were rejected ({rejected}); their lines and reasons are in {:?}",
                self.rejects_path
            ))
            .into()),
        }
    }
}

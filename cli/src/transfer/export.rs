//! `export`: parts of a table are scanned side by side, a page of each at a time.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use ringkv_client::core::{Output, Request};
use ringkv_client::limits::PAGE_ROWS_MAX;
use ringkv_client::{Cursor, Error, PageOptions, Rows};

use super::{Progress, Transfer, in_file, reopen, run_wave};
use crate::arguments::Place;
use crate::output::{Outcome, note, print_more};

const PARTS: u32 = 16;

#[derive(Debug, clap::Args)]
pub struct Export {
    /// Write to this file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    transfer: Transfer,
    #[command(flatten)]
    place: Place,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Position {
    /// The parts that are unfinished, with their cursors.
    parts: Vec<(u32, Option<String>)>,
    rows: u64,
    bytes: u64,
}

impl Default for Position {
    fn default() -> Self {
        Self { parts: (0..PARTS).map(|part| (part, None)).collect(), rows: 0, bytes: 0 }
    }
}

/// An export that fails must neither pass for a whole one nor destroy the one before it.
struct Draft {
    file: File,
    path: PathBuf,
    /// A pipe, a device or a link to no named file has none, and is written directly.
    final_path: Option<PathBuf>,
}

impl Draft {
    fn open(output: &Path, length: u64) -> Result<Self, Error> {
        let earlier = output.metadata().ok();
        let final_path = output.canonicalize().unwrap_or_else(|_| output.into());
        if final_path.is_symlink() || earlier.as_ref().is_some_and(|it| !it.is_file()) {
            return Ok(Self {
                file: reopen(output, length)?,
                path: output.into(),
                final_path: None,
            });
        }
        if earlier.as_ref().is_some_and(|it| it.permissions().readonly()) {
            return Err(Error::invalid(format!("{output:?} is read-only; name another file")));
        }
        let path = final_path.with_added_extension("partial");
        let file = reopen(&path, length)?;
        if let Some(earlier) = earlier {
            file.set_permissions(earlier.permissions()).map_err(in_file(&path))?;
        }
        Ok(Self { file, path, final_path: Some(final_path) })
    }

    fn publish(self) -> Result<(), Error> {
        let Some(final_path) = self.final_path else { return Ok(()) };
        self.file
            .sync_data()
            .and_then(|()| fs::rename(&self.path, final_path))
            .map_err(in_file(&self.path))
    }
}

pub(crate) fn export(Export { output, transfer, place }: &Export) -> Outcome {
    if transfer.checkpoint.is_some() && output.is_none() {
        return Err(
            Error::invalid("--checkpoint needs --output, a file that can be gone on with").into()
        );
    }
    let client = place.connection.client()?;
    let cluster = client.cluster()?;
    let job = format!(
        "export {} {} {output:?}",
        cluster.id,
        cluster.table_named(&place.table).map_err(Error::invalid)?.id
    );
    let mut position: Position = transfer.load(&job)?;
    let mut draft = output.as_ref().map(|path| Draft::open(path, position.bytes)).transpose()?;
    let mut progress = Progress::new("exporting", transfer.rate, position.rows);
    let limit =
        transfer.wave_rows((PARTS * PAGE_ROWS_MAX) as usize).div_ceil(PARTS as usize) as u32;

    while !position.parts.is_empty() {
        let cursors =
            position.parts.iter().map(|(_, cursor)| cursor.as_deref().map(str::parse).transpose());
        let cursors: Vec<Option<Cursor>> =
            cursors.collect::<Result<_, _>>().map_err(Error::invalid)?;
        let requests =
            position.parts.iter().zip(&cursors).map(|(&(part, _), cursor)| Request::Page {
                rows: Rows::Table { part, parts: PARTS },
                options: PageOptions {
                    table: &place.table,
                    level: place.consistency,
                    limit,
                    cursor: cursor.as_ref(),
                },
            });
        let (outputs, mut text, mut rows) =
            (run_wave(&client, &Vec::from_iter(requests), true)?, String::new(), 0);
        for ((part, _), output) in std::mem::take(&mut position.parts).into_iter().zip(outputs) {
            let Output::Page(page) = output else { unreachable!("a scan gives a page") };
            page.entries.iter().for_each(|entry| text.extend([&entry.to_json(), "\n"]));
            rows += page.entries.len() as u64;
            position.parts.extend(page.cursor.map(|cursor| (part, Some(cursor.to_string()))));
        }
        match &mut draft {
            Some(Draft { file, path, .. }) => {
                file.write_all(text.as_bytes()).map_err(in_file(path))?
            }
            None if print_more(text.as_bytes())? => {}
            None => return Ok(()),
        }
        (position.rows, position.bytes) =
            (position.rows + rows, position.bytes + text.len() as u64);
        transfer.save(&job, &position, draft.iter().map(|draft| &draft.file))?;
        progress.advance(rows);
    }
    drop(progress);
    draft.map(Draft::publish).transpose()?;
    transfer.forget();
    note(format_args!("exported {} rows", position.rows));
    Ok(())
}

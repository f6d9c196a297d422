//! `export`: parts of a table are scanned side by side, a page of each at a time.

use std::io::Write;
use std::path::PathBuf;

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
    let mut file = output
        .as_ref()
        .map(|path| reopen(path, position.bytes).map(|file| (file, path)))
        .transpose()?;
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
        match &mut file {
            Some((file, path)) => file.write_all(text.as_bytes()).map_err(in_file(path))?,
            None if print_more(text.as_bytes())? => {}
            None => return Ok(()),
        }
        (position.rows, position.bytes) =
            (position.rows + rows, position.bytes + text.len() as u64);
        transfer.save(&job, &position, file.iter().map(|(file, _)| file))?;
        progress.advance(rows);
    }
    drop(progress);
    transfer.forget();
    note(format_args!("exported {} rows", position.rows));
    Ok(())
}

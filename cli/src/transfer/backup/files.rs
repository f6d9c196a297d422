//! A backup's directory: a manifest, and a file for each part of each table.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use ringkv_client::limits::FRAME_BYTES_MAX;
use ringkv_client::{Cluster, Error, Row, Table, Timestamp, decode_rows};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::transfer::in_file;

const MANIFEST: &str = "backup.json";
const FORMAT: u32 = 1;
pub(super) const PARTS_MAX: u32 = 9999;
/// No time from this one on can be shown.
const YEAR_10000: Timestamp = Timestamp(253_402_300_800_000_000);

#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct Manifest {
    pub(super) cluster: String,
    /// A time before its list of tables was taken.
    pub(super) began: Timestamp,
    /// Of each table.
    pub(super) parts: u32,
    pub(super) tables: Vec<Table>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Sealed<'a> {
    format: u32,
    checksum: String,
    #[serde(borrow)]
    backup: &'a serde_json::value::RawValue,
}

#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub(super) manifest: &'a Manifest,
    pub(super) table: &'a Table,
    pub(super) number: u32,
}

/// Which writes a part is sure to hold.
#[derive(Clone, Copy)]
pub(super) struct Coverage {
    /// Those that were acknowledged before this.
    pub(super) until: Timestamp,
    /// Those below a quorum too, since every replica was read.
    pub(super) has_all_replicas: bool,
}

/// A file that appears under its name only once it is whole and synced.
struct Draft(BufWriter<NamedTempFile>);

impl Draft {
    fn new(dir: &Path) -> io::Result<Self> {
        Ok(Self(BufWriter::new(tempfile::Builder::new().prefix(".draft").tempfile_in(dir)?)))
    }

    fn finish(self, dir: &Path, path: &Path) -> io::Result<()> {
        let file = self.0.into_inner()?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    }
}

fn checksum(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

impl Manifest {
    pub(super) fn of(cluster: &Cluster, began: Timestamp, parts: u32) -> Self {
        Self { cluster: cluster.id.to_string(), began, parts, tables: cluster.tables.clone() }
    }

    pub(super) fn is_in(dir: &Path) -> bool {
        dir.join(MANIFEST).exists()
    }

    pub(super) fn store(&self, dir: &Path) -> Result<(), Error> {
        let store = || {
            let (backup, mut draft) = (&*serde_json::value::to_raw_value(self)?, Draft::new(dir)?);
            serde_json::to_writer(
                &mut draft.0,
                &Sealed { format: FORMAT, checksum: checksum(backup.get()), backup },
            )?;
            draft.finish(dir, &dir.join(MANIFEST))
        };
        store().map_err(in_file(dir))
    }

    pub(super) fn load(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(MANIFEST);
        let text = fs::read(&path).map_err(|error| {
            Error::invalid(format!("{dir:?} is not a backup: {MANIFEST}: {error}"))
        })?;
        let damaged = || Error::invalid(format!("{path:?} is damaged"));
        let sealed: Sealed<'_> = serde_json::from_slice(&text).map_err(|_| damaged())?;
        if sealed.format != FORMAT {
            return Err(Error::invalid(format!(
                "{path:?} has format {}, and this program reads {FORMAT}; upgrade it",
                sealed.format
            )));
        }
        let is_usable = |it: &Self| (1..=PARTS_MAX).contains(&it.parts) && it.began < YEAR_10000;
        let manifest = serde_json::from_str::<Self>(sealed.backup.get()).ok().filter(is_usable);
        manifest.filter(|_| sealed.checksum == checksum(sealed.backup.get())).ok_or_else(damaged)
    }

    pub(super) fn all_parts(&self) -> impl Iterator<Item = Part<'_>> {
        self.tables.iter().flat_map(move |table| {
            (0..self.parts).map(move |number| Part { manifest: self, table, number })
        })
    }
}

/// A part's file is its coverage, then chunks, then an empty chunk. Each chunk's checksum is
/// seeded by the last one's, and the first by what the part is, so nothing can be swapped or left out.
pub(super) struct PartWriter {
    draft: Draft,
    checksum: u64,
}

impl PartWriter {
    pub(super) fn add(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.checksum = xxh3_64_with_seed(chunk, self.checksum);
        let parts = [&(chunk.len() as u32).to_le_bytes(), chunk, &self.checksum.to_le_bytes()];
        parts.into_iter().try_for_each(|bytes| self.draft.0.write_all(bytes))
    }

    pub(super) fn finish(mut self, dir: &Path, part: Part<'_>) -> io::Result<()> {
        self.add(&[])?;
        self.draft.finish(dir, &part.path(dir))
    }
}

fn read_array<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}

impl Part<'_> {
    pub(super) fn name(self) -> String {
        format!("table{}-part{:04}.rows", self.table.id, self.number)
    }

    pub(super) fn path(self, dir: &Path) -> PathBuf {
        dir.join(self.name())
    }

    pub(super) fn rows(self) -> ringkv_client::Rows<'static> {
        ringkv_client::Rows::Table { part: self.number, parts: self.manifest.parts }
    }

    fn seed(self, head: [u8; 9]) -> u64 {
        let Manifest { cluster, parts, .. } = self.manifest;
        xxh3_64_with_seed(&head, xxh3_64(format!("{cluster} {parts} {}", self.name()).as_bytes()))
    }

    pub(super) fn create(self, dir: &Path, coverage: Coverage) -> io::Result<PartWriter> {
        let mut draft = Draft::new(dir)?;
        let mut head = [coverage.has_all_replicas.into(); 9];
        head[..8].copy_from_slice(&coverage.until.0.to_le_bytes());
        draft.0.write_all(&head)?;
        Ok(PartWriter { draft, checksum: self.seed(head) })
    }

    /// Hands over each chunk's rows once it has been checked.
    pub(super) fn read(
        self,
        dir: &Path,
        mut take: impl FnMut(Vec<Row>) -> Result<(), Error>,
    ) -> Result<Coverage, Error> {
        let path = self.path(dir);
        let damaged = |cause: &str| Error::invalid(format!("{path:?} is damaged: {cause}"));
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Error::invalid(format!(
                "the backup is incomplete: {path:?} is missing; finish it, or copy in the other shares"
            )),
            io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
            _ => in_file(&path)(error),
        };
        let mut file = BufReader::new(File::open(&path).map_err(failed)?);
        let head @ [until @ .., flag] = read_array::<9>(&mut file).map_err(failed)?;
        let coverage =
            Coverage { until: Timestamp(u64::from_le_bytes(until)), has_all_replicas: flag == 1 };
        let mut checksum = self.seed(head);
        loop {
            let length = u32::from_le_bytes(read_array(&mut file).map_err(failed)?) as usize;
            let mut chunk = vec![0; length.min(FRAME_BYTES_MAX)];
            file.read_exact(&mut chunk).map_err(failed)?;
            checksum = xxh3_64_with_seed(&chunk, checksum);
            if checksum.to_le_bytes() != read_array(&mut file).map_err(failed)? {
                return Err(damaged("a checksum is wrong"));
            } else if length == 0 {
                return if file.read(&mut [0]).map_err(failed)? == 0 {
                    Ok(coverage)
                } else {
                    Err(damaged("it goes on past its end"))
                };
            }
            take(decode_rows(&chunk.into()).map_err(|error| damaged(&error.to_string()))?)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use ringkv_client::{TableId, TableSpec, encode_rows};
    use ringkv_sim_world::fuzz;
    use ringkv_wire::RowFields;

    use super::super::verify;
    use super::*;

    const BEGAN: Timestamp = Timestamp(1_800_000_000_000_000);

    fn manifest() -> Manifest {
        let tables = vec![Table { id: TableId(1), spec: TableSpec::new("t") }];
        Manifest { cluster: "c".into(), began: BEGAN, parts: 32, tables }
    }

    /// Some file systems flush a file that is overwritten, which would take most of the time.
    fn vacated(path: PathBuf) -> PathBuf {
        _ = fs::remove_file(&path);
        path
    }

    #[test]
    fn any_manifest_is_refused_or_usable() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = temporary.path();
        fuzz(&serde_json::to_vec(&manifest()).unwrap(), |bytes| {
            let backup = String::from_utf8_lossy(bytes);
            let sum = checksum(&backup);
            let sealed = format!(r#"{{"format":{FORMAT},"checksum":"{sum}","backup":{backup}}}"#);
            fs::write(vacated(dir.join(MANIFEST)), sealed).unwrap();
            let Ok(manifest) = Manifest::load(dir) else { return false };
            assert!(manifest.all_parts().nth(PARTS_MAX as usize).is_none());
            assert!(verify(dir, &manifest, &[]).unwrap().as_of.ends_with('Z'));
            true
        });
    }

    #[test]
    fn any_part_is_refused_or_yields_the_rows_that_were_written() {
        let (temporary, manifest) = (tempfile::tempdir().unwrap(), manifest());
        let (dir, part) = (temporary.path(), manifest.all_parts().next().unwrap());
        let write = |chunk: &[u8]| {
            let coverage = Coverage { until: BEGAN, has_all_replicas: true };
            let mut writer = part.create(dir, coverage).unwrap();
            writer.add(chunk).and_then(|()| writer.add(&[])).unwrap();
            writer.draft.0.into_inner().unwrap().persist(vacated(part.path(dir))).unwrap();
        };
        let reads_as = |chunk: &[u8]| {
            let mut rows = Vec::<Row>::new();
            let read = part.read(dir, |more| {
                rows.extend(more);
                Ok(())
            });
            read.inspect(|_| assert_eq!(encode_rows(rows.iter()), chunk)).is_ok()
        };
        let rows = [b"a", b"b"]
            .map(|key| RowFields { key, value: b"value", ..Default::default() }.encode().unwrap());
        let valid = encode_rows(rows.iter());
        fuzz(&valid, |chunk| {
            write(chunk);
            reads_as(chunk)
        });

        write(&valid);
        fuzz(&fs::read(part.path(dir)).unwrap(), |file| {
            fs::write(vacated(part.path(dir)), file).unwrap();
            reads_as(&valid)
        });
    }
}

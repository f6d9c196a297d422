//! A version on disk. It is stored whole and twice, so that the loss of one copy loses nothing.
//!
//! Nothing acts on a manifest until both copies are durable. So if they differ, either will do.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::{Buf, BufMut};
use futures_lite::future::zip;
use ringkv_env::sealed::{self, Format};
use ringkv_wire::{KeyRef, TableId, Timestamp, Token, Tokens};

use crate::codec::{Malformed, Span, put_list, put_sized, take_list, take_sized};
use crate::damage::Damage;
use crate::error::During;
use crate::files::{FileKind, FileName, StoredFile, Trash};
use crate::log::Segment;
use crate::table::Table;
use crate::version::{Run, ScrubProgress, Usage, Version};
use crate::{Error, Host};

/// The version also covers the formats of the files that a manifest lists.
pub(crate) const MANIFEST: Twins =
    Twins { name: "manifest", format: Format { magic: *b"RKVMANIF", version: 1 } };

const END_UNKNOWN: u64 = u64::MAX;
/// The flags of a damage record.
const ROWS_ARE_LOST: u8 = 1;
const IN_ONE_TABLE: u8 = 2;

/// A sealed file that is kept in two copies.
pub(crate) struct Twins {
    pub name: &'static str,
    pub format: Format,
}

pub(crate) struct Loaded<T> {
    pub contents: T,
    pub copies_agree: bool,
}

impl Twins {
    fn paths(&self, dir: &Path) -> [std::path::PathBuf; 2] {
        ["a", "b"].map(|copy| dir.join(format!("{}-{copy}", self.name)))
    }

    /// First syncs the directory, so that the files which the payload names cannot vanish.
    pub(crate) async fn store(
        &self,
        env: &impl Host,
        dir: &Path,
        payload: &[u8],
    ) -> Result<(), Error> {
        env.sync_dir(dir).await.during("sync", dir)?;
        let store =
            async |path| sealed::store(env, path, self.format, payload).await.during("write", path);
        let [a, b] = &self.paths(dir);
        let (a, b) = zip(store(a), store(b)).await;
        a.and(b)
    }

    /// Gives `None` only if both copies are absent.
    pub(crate) async fn load<T>(
        &self,
        env: &impl Host,
        dir: &Path,
        decode: impl FnOnce(&[u8]) -> Result<T, Malformed>,
    ) -> Result<Option<Loaded<T>>, Error> {
        let load = async |path| sealed::load(env, path, self.format).await.during("read", path);
        let [a_path, b_path] = &self.paths(dir);
        let (a, b) = (load(a_path).await, load(b_path).await);
        for error in [&a, &b].into_iter().filter_map(|copy| copy.as_ref().err()) {
            tracing::warn!("{error}");
        }
        let copies_agree = matches!((&a, &b), (Ok(a), Ok(b)) if a == b);
        let (path, payload) = match (a, b) {
            (Ok(Some(payload)), _) => (a_path, payload),
            (_, Ok(Some(payload))) => (b_path, payload),
            (a, b) => return a.and(b).map(|_| None),
        };
        let damaged =
            |Malformed(cause)| Error::Damaged { path: path.as_path().into(), offset: 0, cause };
        Ok(Some(Loaded { contents: decode(&payload).map_err(damaged)?, copies_agree }))
    }

    pub(crate) fn missing(&self, dir: &Path) -> Error {
        let cause = "both copies are missing; restore this node from a backup or replace it";
        Error::io("read", &self.paths(dir)[0], io::Error::new(io::ErrorKind::NotFound, cause))
    }
}

pub(crate) struct Manifest {
    /// Keeps a value from posing as a log frame.
    pub salt: u64,
    pub next_serial: u64,
    /// No row in a segment whose end is known has a higher timestamp.
    pub highest_logged: Timestamp,
    pub version: Rc<Version>,
}

impl Manifest {
    pub(crate) async fn load(
        env: &impl Host,
        dir: &Path,
        trash: &Rc<Trash>,
    ) -> Result<Loaded<Self>, Error> {
        let loaded = MANIFEST.load(env, dir, |bytes| Self::decode(bytes, trash)).await?;
        loaded.ok_or_else(|| MANIFEST.missing(dir))
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let Version { runs, values, log, damage, usage, scrub, .. } = &*self.version;
        let mut out = Vec::new();
        for number in [
            self.salt,
            self.next_serial,
            self.highest_logged.0,
            usage.live_bytes,
            usage.garbage_bytes,
            usage.suspect_bytes,
            scrub.ended_micros,
            scrub.next.0,
        ] {
            out.put_u64_le(number);
        }
        put_list(&mut out, log, |out, segment| {
            put_file(out, &segment.file);
            out.put_u64_le(segment.end.get().unwrap_or(END_UNKNOWN));
        });
        put_list(&mut out, values.values(), |out, file| put_file(out, file));
        put_list(&mut out, runs, |out, run| {
            put_list(out, run.tables.iter(), |out, table| {
                put_file(out, &table.file);
                table.summary.encode(out);
                put_tokens(out, table.tokens);
                out.put_u64_le(table.highest.0);
                out.put_u32_le(table.entries);
                put_sized(out, &table.last_key);
            });
        });
        put_list(&mut out, damage, |out, damage| {
            put_name(out, damage.file);
            out.put_u64_le(damage.offset);
            put_tokens(out, damage.tokens);
            out.put_u8(
                damage.lost_up_to.map_or(0, |_| ROWS_ARE_LOST)
                    | damage.table.map_or(0, |_| IN_ONE_TABLE),
            );
            out.put_u64_le(damage.lost_up_to.unwrap_or_default().0);
            damage.table.inspect(|table| out.put_u32_le(table.0));
        });
        out
    }

    pub(crate) fn decode(mut bytes: &[u8], trash: &Rc<Trash>) -> Result<Self, Malformed> {
        let bytes = &mut bytes;
        let mut number = || bytes.try_get_u64_le();
        let (salt, next_serial, highest_logged) = (number()?, number()?, Timestamp(number()?));
        let usage =
            Usage { live_bytes: number()?, garbage_bytes: number()?, suspect_bytes: number()? };
        let scrub = ScrubProgress { ended_micros: number()?, next: Token(number()?) };

        // After shards were split and joined again, one table can be listed with two token ranges.
        let mut files = BTreeMap::new();
        let mut take_file = |bytes: &mut &[u8]| {
            let (name, size) = (take_name(bytes)?, bytes.try_get_u32_le()?);
            let file =
                files.entry(name).or_insert_with(|| StoredFile::new(name, size.into(), trash));
            Ok::<_, Malformed>(file.clone())
        };
        let log = take_list(bytes, |bytes| {
            let (file, end) = (take_file(bytes)?, bytes.try_get_u64_le()?);
            Ok(Segment::new(file, (end != END_UNKNOWN).then_some(end)))
        })?;
        let values = take_list(bytes, &mut take_file)?;
        let runs = take_list(bytes, |bytes| {
            take_list(bytes, |bytes| {
                Ok(Rc::new(Table {
                    file: take_file(bytes)?,
                    summary: Span::decode(bytes)?,
                    tokens: take_tokens(bytes)?,
                    highest: Timestamp(bytes.try_get_u64_le()?),
                    entries: bytes.try_get_u32_le()?,
                    last_key: KeyRef::parse_prefix(take_sized(bytes)?)?.bytes().into(),
                }))
            })
        })?;
        let damage = take_list(bytes, |bytes| {
            let (file, offset) = (take_name(bytes)?, bytes.try_get_u64_le()?);
            let (tokens, flags) = (take_tokens(bytes)?, bytes.try_get_u8()?);
            let lost_up_to =
                (flags & ROWS_ARE_LOST != 0).then_some(Timestamp(bytes.try_get_u64_le()?));
            let table = (flags & IN_ONE_TABLE != 0).then(|| bytes.try_get_u32_le()).transpose()?;
            Ok(Damage { file, offset, tokens, lost_up_to, table: table.map(TableId) })
        })?;

        // No file has an id this high, so the runs made later cannot clash with these.
        let ids = (0..=u64::MAX).rev();
        let runs = ids.zip(runs).map(|(id, tables)| Run { id, tables: tables.into() }).collect();
        let mut version = Version { runs, log, damage, usage, scrub, ..Version::default() };
        version.add_values(values);
        version.settle();
        Ok(Self { salt, next_serial, highest_logged, version: version.into() })
    }
}

fn put_name(out: &mut Vec<u8>, name: FileName) {
    out.put_u64_le(name.id);
    out.put_u8(name.kind as u8);
}

fn take_name(bytes: &mut &[u8]) -> Result<FileName, Malformed> {
    let id = bytes.try_get_u64_le()?;
    let kind = FileKind::ALL.get(usize::from(bytes.try_get_u8()?));
    Ok(FileName { id, kind: *kind.ok_or(Malformed("it lists an unknown kind of file"))? })
}

fn put_file(out: &mut Vec<u8>, file: &StoredFile) {
    put_name(out, file.name);
    out.put_u32_le(file.bytes.get().try_into().expect("files are cut below 4 GiB"));
}

fn put_tokens(out: &mut Vec<u8>, tokens: Tokens) {
    out.put_u64_le(tokens.first.0);
    out.put_u64_le(tokens.last.0);
}

fn take_tokens(bytes: &mut &[u8]) -> Result<Tokens, Malformed> {
    Ok(Tokens { first: Token(bytes.try_get_u64_le()?), last: Token(bytes.try_get_u64_le()?) })
}

//! A file of hints, `TARGET-ID.hint` or `TARGET-ID.sloppy`.
//!
//! It is a series of batches, each padded to a block: `RKH1`, a crc32c (4), the length of the rows
//! (4), and each row after its own length (4). The checksum covers the id, the batch's offset and
//! all that follows it in the batch.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use ringkv_env::{AlignedBuf, BLOCK_BYTES, File};
use ringkv_wire::limits::ROW_BYTES_MAX;
use ringkv_wire::{NodeId, Row, decode_rows, encode_rows};

const MAGIC: [u8; 4] = *b"RKH1";
const HEADER_BYTES: usize = 12;
/// A batch ends with the row that takes it to this size.
pub(super) const BATCH_BYTES: usize = 128 << 10;
const PAYLOAD_BYTES_MAX: usize = 2 * BATCH_BYTES + ROW_BYTES_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// A convenience: enough replicas have the row without it.
    Ordinary,
    /// It counted as one of the write's copies.
    Sloppy,
}

pub(super) struct HintFile {
    pub(super) path: PathBuf,
    pub(super) target: NodeId,
    pub(super) kind: Kind,
    id: u64,
    pub(super) bytes: Cell<u64>,
    /// Nothing more is appended once this is set.
    pub(super) is_sealed: Cell<bool>,
}

/// What lies at an offset.
pub(super) enum Batch {
    Rows {
        rows: Vec<Row>,
        bytes: u64,
    },
    /// The block starts no valid batch.
    Bad,
    End,
}

impl Kind {
    fn extension(self) -> &'static str {
        match self {
            Self::Ordinary => "hint",
            Self::Sloppy => "sloppy",
        }
    }
}

impl HintFile {
    pub(super) fn new(dir: &Path, target: NodeId, kind: Kind, id: u64) -> Self {
        let path = dir.join(format!("{target}-{id:016x}.{}", kind.extension()));
        Self { path, target, kind, id, bytes: Cell::new(0), is_sealed: Cell::new(false) }
    }

    pub(super) fn named(dir: &Path, name: &str) -> Option<Self> {
        let (stem, extension) = name.split_once('.')?;
        let kind =
            [Kind::Ordinary, Kind::Sloppy].into_iter().find(|it| it.extension() == extension)?;
        let (target, id) = stem.split_once('-')?;
        Some(Self::new(dir, target.parse().ok()?, kind, u64::from_str_radix(id, 16).ok()?))
    }

    fn checksum(&self, offset: u64, bytes: &[u8]) -> [u8; 4] {
        let place = [self.id.to_le_bytes(), offset.to_le_bytes()];
        crc32c::crc32c_append(crc32c::crc32c(place.as_flattened()), bytes).to_le_bytes()
    }

    pub(super) fn encode<'a>(
        &self,
        offset: u64,
        rows: impl Iterator<Item = &'a Row> + Clone,
    ) -> AlignedBuf {
        let mut batch = AlignedBuf::default();
        batch.resize(HEADER_BYTES);
        batch.extend_from_slice(&encode_rows(rows));
        let length = (batch.len() - HEADER_BYTES) as u32;
        batch[8..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
        let checksum = self.checksum(offset, &batch[8..]);
        batch[..8].copy_from_slice([MAGIC, checksum].as_flattened());
        batch.pad_to_block();
        batch
    }

    pub(super) async fn read(&self, file: &impl File, offset: u64) -> io::Result<Batch> {
        let mut bytes = file.read_at(offset, BLOCK_BYTES).await?;
        if bytes.is_empty() {
            return Ok(Batch::End);
        }
        let Some(length) = batch_length(&bytes) else { return Ok(Batch::Bad) };
        let padded = length.next_multiple_of(BLOCK_BYTES);
        if padded > BLOCK_BYTES {
            bytes = file.read_at(offset, padded).await?;
        }
        let rows = self.decode(offset, &bytes);
        Ok(rows.map_or(Batch::Bad, |rows| Batch::Rows { rows, bytes: padded as u64 }))
    }

    fn decode(&self, offset: u64, bytes: &[u8]) -> Option<Vec<Row>> {
        let batch = bytes.get(..batch_length(bytes)?)?;
        if batch[4..8] != self.checksum(offset, &batch[8..]) {
            return None;
        }
        decode_rows(&Bytes::copy_from_slice(&batch[HEADER_BYTES..])).ok()
    }
}

/// With its header, and without its padding.
fn batch_length(bytes: &[u8]) -> Option<usize> {
    let length = bytes.strip_prefix(&MAGIC)?.get(4..)?.try_get_u32_le().ok()? as usize;
    (length <= PAYLOAD_BYTES_MAX).then_some(HEADER_BYTES + length)
}

#[cfg(test)]
mod tests {
    use ringkv_sim_world::fuzz;
    use ringkv_wire::{RowFields, Timestamp};

    use super::*;

    fn example() -> (HintFile, Vec<Row>) {
        let fields = RowFields { key: b"k", timestamp: Timestamp(7), ..Default::default() };
        let rows = [&b"one"[..], b""].map(|value| RowFields { value, ..fields }.encode().unwrap());
        (
            HintFile::named("d".as_ref(), "0000000000000001-000000000000002a.sloppy").unwrap(),
            rows.into(),
        )
    }

    /// Hints outlive upgrades, so the format may not change unnoticed.
    #[test]
    fn the_format_is_pinned() {
        let (file, rows) = example();
        assert_eq!((file.target, file.kind, file.id), (NodeId(1), Kind::Sloppy, 42));
        let batch = file.encode(4096, rows.iter());
        assert_eq!(hex::encode(&batch[..16]), "524b4831f38d76fe5700000029000000");
        assert_eq!(file.decode(4096, &batch), Some(rows));
    }

    #[test]
    fn a_flipped_bit_or_another_place_makes_a_batch_bad() {
        let (file, rows) = example();
        let mut batch = file.encode(0, rows.iter());
        assert_eq!(file.decode(4096, &batch), None);
        for bit in 0..8 * batch_length(&batch).unwrap() {
            batch[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(file.decode(0, &batch), None);
            batch[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn any_batch_is_bad_or_yields_all_its_rows() {
        let (file, rows) = example();
        let valid = file.encode(0, rows.iter());
        fuzz(&valid[8..batch_length(&valid).unwrap()], |covered| {
            let batch = [&MAGIC[..], &file.checksum(0, covered), covered].concat();
            let Some(rows) = file.decode(0, &batch) else { return false };
            assert_eq!(encode_rows(rows.iter()), &batch[HEADER_BYTES..]);
            true
        });
    }

    #[test]
    fn any_name_is_refused_or_leads_to_a_file_in_the_directory() {
        let dir = Path::new("d");
        fuzz(b"0000000000000001-000000000000002a.hint", |name| {
            let file = HintFile::named(dir, &String::from_utf8_lossy(name));
            file.inspect(|file| assert_eq!(file.path.parent(), Some(dir))).is_some()
        });
    }
}

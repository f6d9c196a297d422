//! Lists of rows, each after its length (4), and the batch: a row whose value is such a list.
//!
//! A batch is stamped, checked, sent and hinted like any row. A replica stores the rows inside it,
//! which take their table, timestamp and expiry from it.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{Kind, Row, RowError, RowFields, RowRef, set_table, set_times};
use crate::limits::{BATCH_BYTES_MAX, BATCH_ROWS_MAX};

pub fn encode_rows<'a>(rows: impl Iterator<Item = &'a Row> + Clone) -> Vec<u8> {
    let mut out = Vec::with_capacity(rows.clone().map(|row| 4 + row.0.len()).sum());
    for Row(bytes) in rows {
        out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
        out.extend_from_slice(bytes);
    }
    out
}

/// The rows share the memory of `list`.
pub fn decode_rows(list: &Bytes) -> Result<Vec<Row>, RowError> {
    split(list).map(|row| Row::parse(list.slice_ref(row?))).collect()
}

fn split(mut list: &[u8]) -> impl Iterator<Item = Result<&[u8], RowError>> {
    std::iter::from_fn(move || {
        let whole = Some(std::mem::take(&mut list)).filter(|list| !list.is_empty())?;
        let parts = whole
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
        let Some((row, rest)) = parts else { return Some(Err(RowError::Malformed("cut short"))) };
        list = rest;
        Some(Ok(row))
    })
}

impl RowFields<'_> {
    /// A batch of `rows` under these fields. Of rows with one sort key, the last is kept.
    pub fn encode_batch(self, rows: &[Row]) -> Result<Row, RowError> {
        let mut seen = BTreeSet::new();
        let kept: Vec<_> =
            rows.iter().rev().filter(|row| seen.insert(row.view().key().sort())).collect();
        let value = &encode_rows(kept.into_iter().rev());
        RowFields { kind: Kind::Batch, sort: &[], terms: &[], value, ..self }.encode()
    }
}

impl RowRef<'_> {
    #[cold]
    pub(super) fn check_batch(self) -> Result<Self, RowError> {
        let (key, mut count) = (self.key(), 0);
        for row in split(self.value()) {
            let row = RowRef::parse_alone(row?)?;
            let is_within =
                (row.key().token(), row.key().partition()) == (key.token(), key.partition());
            if !is_within || row.kind() > Kind::Tombstone {
                return Err(RowError::Malformed("a batch holds a row that does not belong in it"));
            }
            count += 1;
        }
        match count {
            0 => Err(RowError::EmptyBatch),
            ..=BATCH_ROWS_MAX if self.value().len() <= BATCH_BYTES_MAX => Ok(self),
            _ => Err(RowError::BatchSize),
        }
    }

    /// The rows that storing it stores: those inside a batch, and otherwise itself.
    pub fn unbatched(self) -> Vec<Row> {
        if self.kind() != Kind::Batch {
            return vec![self.to_row()];
        }
        let settle = |row: &[u8]| {
            let mut bytes = row.to_vec();
            set_table(&mut bytes, self.key().table());
            set_times(
                &mut bytes,
                self.timestamp(),
                self.expiry().filter(|_| RowRef(row).kind() == Kind::Value),
            );
            Row(bytes.into())
        };
        split(self.value()).flatten().map(settle).collect()
    }
}

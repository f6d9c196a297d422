//! Reads the log back into the memtable.
//!
//! A gap between frames is damage if it lies below a position known to have been synced, and a torn
//! tail otherwise. The manifest, the next segment and later frames each vouch for such positions,
//! so segments are read newest first. The order of rows does not matter to a merge.

use ringkv_env::{AlignedBuf, BLOCK_BYTES, Durability, File};
use ringkv_wire::Timestamp;

use super::Segment;
use super::frame::{self, Frame, Witness};
use crate::codec::{CUT_SHORT, Malformed, Span};
use crate::damage::Damage;
use crate::files::{FileName, Window};
use crate::memtable::Place;
use crate::shard::Shard;
use crate::{Error, Host};

const SEGMENT_BYTES_MAX: u64 = 1 << 30;

impl<E: Host> Shard<E> {
    pub(crate) async fn replay(&self) -> Result<(), Error> {
        // It covers the segments whose ends the manifest gives.
        let highest_sealed = self.log.highest.get();
        let mut next: Option<Witness> = None;
        for segment in self.version().log.iter().rev() {
            let end = segment.end.get().or(next.map(|next| next.previous_end.into()));
            let highest = match next {
                Some(next) => next.highest_before,
                None if end.is_some() => highest_sealed,
                None => Timestamp(u64::MAX),
            };
            next = self.replay_segment(segment, end, highest).await?;
        }
        self.edit(|version| version.log.retain(|segment| segment.end.get() != Some(0)));
        Ok(())
    }

    /// `highest` bounds the segment's timestamps. Gives the witness of its first intact frame.
    async fn replay_segment(
        &self,
        segment: &std::rc::Rc<Segment>,
        known_end: Option<u64>,
        highest: Timestamp,
    ) -> Result<Option<Witness>, Error> {
        let name = segment.file.name;
        if known_end == Some(0) {
            segment.end.set(known_end);
            return Ok(None);
        }
        let read = self.patiently(async || self.read_segment(name, known_end).await).await;
        let window = self.unless_damaged(read, || self.log_damage(name, 0, highest))?;
        let Some(Window { mut bytes, .. }) = window else {
            segment.end.set(Some(0));
            return Ok(None);
        };
        if known_end.is_none() && (bytes.len() as u64) < segment.file.bytes.get() {
            self.lose(name, bytes.len(), highest, CUT_SHORT);
        }
        segment.file.bytes.set(segment.file.bytes.get().max(bytes.len() as u64));

        let frames = self.frames_in(name, &mut bytes).await;
        let vouched = frames.iter().map(|(_, frame)| u64::from(frame.witness.synced)).max();
        let synced = known_end.or(vouched).unwrap_or(0) as usize;

        const GAP: Malformed = Malformed("a batch that was synced fails its checksum");
        let mut end = 0;
        let mut index = None;
        for (offset, frame) in &frames {
            if *offset > end {
                if end >= synced {
                    break;
                }
                self.lose(name, end, frame.witness.highest_before, GAP);
            }
            let attach = || self.active.borrow_mut().attach(segment.clone());
            let place =
                Place { segment: *index.get_or_insert_with(attach), offset: *offset as u32 };
            self.apply(frame::rows(frame.bytes), place).await;
            let highest = frame::rows(frame.bytes).map(|(_, row)| row.timestamp()).max();
            let highest = highest.unwrap_or_default().max(frame.witness.highest_before);
            self.log.highest.set(self.log.highest.get().max(highest));
            end = offset + frame.padded_bytes;
        }
        if end < synced {
            self.lose(name, end, highest, GAP);
        }
        segment.end.set(Some(end as u64));
        Ok(frames.first().map(|(_, frame)| frame.witness))
    }

    /// Those that are intact or can be mended, each with its offset.
    async fn frames_in<'a>(&self, name: FileName, bytes: &'a mut [u8]) -> Vec<(usize, Frame<'a>)> {
        let (seed, mut found) = (self.log.salt ^ name.id, Vec::new());
        let (mut offset, mut last_end) = (0, 0);
        while offset < bytes.len() {
            if let Some(Frame { witness, bytes, padded_bytes }) = Frame::decode(bytes, seed, offset)
            {
                found.push((offset, witness, bytes.len(), padded_bytes));
                offset += padded_bytes;
                last_end = offset;
            } else {
                let claimed_end = frame::claimed_end(bytes, seed, offset);
                if (offset == last_end || claimed_end.is_some())
                    && let Some(at) = frame::mend(bytes, seed, offset)
                {
                    self.write_back(name, bytes, at - at % BLOCK_BYTES).await;
                } else {
                    last_end = claimed_end.unwrap_or(last_end);
                    offset += BLOCK_BYTES;
                }
            }
            self.env.pace().await;
        }
        let bytes = &*bytes;
        let lend = |(offset, witness, length, padded_bytes)| {
            (offset, Frame { witness, bytes: &bytes[offset..][..length], padded_bytes })
        };
        found.into_iter().map(lend).collect()
    }

    /// Large rows are read where the log has them. If this fails, such a read finds the damage.
    async fn write_back(&self, name: FileName, bytes: &[u8], offset: usize) {
        let write = async {
            let (handle, mut block) = (self.files.open(name).await?, AlignedBuf::default());
            block.extend_from_slice(&bytes[offset..][..BLOCK_BYTES]);
            self.files.write((name, &*handle), offset as u64, block, Durability::Synced).await
        };
        let path = self.files.path(name);
        match write.await {
            Ok(_) => tracing::warn!("{}: rebuilt a bad sector near {offset}", path.display()),
            Err(error) => tracing::error!("a bad sector was rebuilt in memory alone: {error}"),
        }
    }

    async fn read_segment(&self, name: FileName, known_end: Option<u64>) -> Result<Window, Error> {
        let handle = self.files.open(name).await?;
        if known_end.is_none() {
            // What a killed process left unsynced is about to be shown to readers.
            self.files.check("sync", name, handle.sync().await)?;
        }
        let size = self.files.check("measure", name, handle.size().await)?;
        let length = size.min(known_end.unwrap_or(size)).min(SEGMENT_BYTES_MAX);
        if length == 0 {
            return Ok(Window::default());
        }
        self.files.read(name, Span::new(0, length as usize)).await
    }

    /// A frame may hold any key of the shard.
    fn log_damage(&self, file: FileName, offset: u64, highest: Timestamp) -> Damage {
        Damage { file, offset, tokens: self.home.tokens(), lost_up_to: Some(highest), table: None }
    }

    fn lose(&self, file: FileName, offset: usize, highest: Timestamp, cause: Malformed) {
        let error = self.files.damaged(file, offset as u64, cause);
        self.record_damage(self.log_damage(file, offset as u64, highest), &error);
    }
}

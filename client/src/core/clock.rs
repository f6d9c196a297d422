//! The timestamps that the library gives to writes.

use ringkv_wire::Timestamp;

/// Its stamps rise strictly. Only stamps that a node has refused as too far ahead are ever taken
/// back, since no write could succeed above them.
#[derive(Debug, Default)]
pub(super) struct Clock {
    /// The cluster's time less the local wall clock's.
    offset_micros: i64,
    last: Timestamp,
    /// The highest stamp of a write that is done.
    accepted: Timestamp,
    /// Counts corrections, so that a burst of refused stamps causes only one.
    pub(super) corrections: u32,
}

impl Clock {
    /// The cluster's time, as far as it is known.
    pub(super) fn read(&self, wall: Timestamp) -> Timestamp {
        Timestamp(wall.0.saturating_add_signed(self.offset_micros))
    }

    pub(super) fn stamp(&mut self, wall: Timestamp) -> Timestamp {
        self.last = self.read(wall).max(self.last.next());
        self.last
    }

    pub(super) fn stamp_above(&mut self, wall: Timestamp, highest: Timestamp) -> Timestamp {
        self.last = self.last.max(highest);
        self.stamp(wall)
    }

    pub(super) fn accept(&mut self, stamp: Timestamp) {
        self.accepted = self.accepted.max(stamp);
    }

    /// Follows a node that refused `stamp`. If the same write was refused before, the cause is an
    /// accepted stamp that is itself too far ahead, and that is given up too.
    pub(super) fn correct(
        &mut self,
        wall: Timestamp,
        node_time: Timestamp,
        stamp: Timestamp,
        refused_before: bool,
    ) {
        self.offset_micros = node_time.0.wrapping_sub(wall.0).cast_signed();
        self.corrections = self.corrections.wrapping_add(1);
        if refused_before {
            self.accepted = self.accepted.min(node_time);
        }
        if stamp > node_time {
            self.last = node_time.max(self.accepted);
        }
    }
}

//! Which of a row's replicas are enough for a request.
//!
//! A level asks for so many of a group: of all replicas, or of those in one datacenter. During a
//! move it asks the same of the old replicas and of the new.

use ringkv_wire::Level;
use smallvec::SmallVec;

/// Some of a plan's replicas, as one bit for each place in its list.
pub(super) type Seats = u32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Quorum(SmallVec<Group, 2>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Group {
    seats: Seats,
    needed: u32,
}

impl Group {
    #[inline]
    fn lacking(self, have: Seats) -> u32 {
        self.needed.saturating_sub((self.seats & have).count_ones())
    }

    #[inline]
    fn majority(self) -> u32 {
        Level::Quorum.needed(self.seats.count_ones() as usize) as u32
    }
}

impl Quorum {
    #[inline]
    pub(super) fn of(seats: Seats, level: Level) -> Self {
        let mut quorum = Self::default();
        quorum.add(seats, level);
        quorum
    }

    /// It never asks for more than there are.
    #[inline]
    pub(super) fn add(&mut self, seats: Seats, level: Level) {
        let count = seats.count_ones() as usize;
        let group = Group { seats, needed: level.needed(count).min(count) as u32 };
        if count > 0 && !self.0.contains(&group) {
            self.0.push(group);
        }
    }

    /// How many more it takes, at least.
    #[inline]
    pub(super) fn lacking(&self, have: Seats) -> usize {
        self.0.iter().map(|group| group.lacking(have)).max().unwrap_or(0) as usize
    }

    #[inline]
    pub(super) fn is_met(&self, have: Seats) -> bool {
        self.lacking(have) == 0
    }

    /// How many groups that are still short it counts in.
    #[inline]
    pub(super) fn worth(&self, seat: Seats, have: Seats) -> usize {
        self.0.iter().filter(|group| group.seats & seat != 0 && group.lacking(have) > 0).count()
    }

    /// How many it has and needs in the group that is furthest behind.
    pub(super) fn tally(&self, have: Seats) -> (usize, usize) {
        let worst = self.0.iter().max_by_key(|group| group.lacking(have));
        worst.map_or((0, 0), |it| ((it.seats & have).count_ones() as usize, it.needed as usize))
    }

    /// Whether any two requests like it share a replica.
    #[inline]
    pub(super) fn is_majority(&self) -> bool {
        self.0.iter().all(|group| group.needed >= group.majority())
    }

    fn with(&self, needed: impl Fn(Group) -> u32) -> Self {
        Self(self.0.iter().map(|&group| Group { needed: needed(group), ..group }).collect())
    }

    pub(super) fn at_least_a_majority(&self) -> Self {
        self.with(|group| group.needed.max(group.majority()))
    }

    pub(super) fn just_one(&self) -> Self {
        self.with(|_| 1)
    }

    pub(super) fn one_more(&self) -> Option<Self> {
        Some(self.with(|group| group.seats.count_ones().min(group.needed + 1)))
            .filter(|more| more != self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_needs_a_majority_of_the_old_replicas_and_of_the_new() {
        let mut quorum = Quorum::of(0b0111, Level::Quorum);
        quorum.add(0b1011, Level::Quorum);
        let enough = Vec::from_iter((0..16).filter(|&have| quorum.is_met(have)));
        assert_eq!(enough, [0b0011, 0b0111, 0b1011, 0b1101, 0b1110, 0b1111]);
        assert_eq!([0b0001, 0b0100, 0b1000].map(|seat| quorum.worth(seat, 0b0110)), [1, 0, 1]);
    }
}

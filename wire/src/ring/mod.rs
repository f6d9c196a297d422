//! Which nodes hold a slice. It is a pure function of the members, shared with clients.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use smallvec::SmallVec;

use crate::{Cluster, Member, Name, Ownership, Replication, Slice, Token};

/// A preference list: indexes into [`Cluster::members`], first choice first.
pub type Replicas = SmallVec<u16, 8>;

/// Lists of up to the default length are worked out once.
const REMEMBERED: usize = 3;

#[derive(Clone, Debug)]
pub struct Ring {
    datacenters: Vec<(Name, Circle)>,
}

/// One datacenter's nodes.
#[derive(Clone, Debug)]
struct Circle {
    /// The slices in which the virtual nodes stand, ascending.
    slices: Vec<Slice>,
    /// The member at each of those positions.
    owners: Vec<u16>,
    /// The start of the list from each of those positions, and from past the last.
    lists: Vec<OnceLock<[u16; REMEMBERED]>>,
    owner_count: usize,
    /// By member: a number for its rack.
    racks: Vec<u16>,
    /// How many racks have at least one owner, at least two, and so on.
    rounds: Vec<usize>,
}

impl Ring {
    /// The owners as they are until the moves under way have ended.
    pub fn new(cluster: &Cluster) -> Self {
        Self::of(cluster, |member| member.ownership != Ownership::Joining)
    }

    /// The owners after that.
    pub fn next(cluster: &Cluster) -> Self {
        let moves = || cluster.moving.iter();
        Self::of(cluster, |member| match member.ownership {
            Ownership::Joining => moves().any(|it| it.joiner() == Some(member.id)),
            _ => moves().all(|it| it.leaver() != Some(member.id)),
        })
    }

    fn of(cluster: &Cluster, is_owner: impl Fn(&Member) -> bool) -> Self {
        let names = BTreeSet::from_iter(cluster.members.iter().map(|it| &it.placement.datacenter));
        let circle = |name: &Name| {
            (
                name.clone(),
                Circle::new(cluster, |it| it.placement.datacenter == *name && is_owner(it)),
            )
        };
        Self { datacenters: names.into_iter().map(circle).collect() }
    }

    #[inline]
    fn circle(&self, datacenter: &Name) -> Option<&Circle> {
        self.datacenters.iter().find(|it| it.0 == *datacenter).map(|it| &it.1)
    }

    /// One datacenter's preference list after another.
    #[inline]
    pub fn replicas(&self, slice: Slice, replication: &Replication) -> Replicas {
        match replication.counts() {
            [(name, count)] => self.replicas_in(name, slice, *count),
            counts => counts
                .iter()
                .flat_map(|(name, count)| self.replicas_in(name, slice, *count))
                .collect(),
        }
    }

    /// A shorter list is the start of a longer one.
    #[inline]
    pub fn replicas_in(&self, datacenter: &Name, slice: Slice, count: u8) -> Replicas {
        self.circle(datacenter).map(|circle| circle.replicas(slice, count)).unwrap_or_default()
    }

    /// What is left of `replication` with the nodes that there are.
    pub fn copies(&self, replication: &Replication) -> Replication {
        let owners = |name| self.circle(name).map_or(0, |circle| circle.owner_count);
        let counts = replication.counts().iter();
        let counts =
            counts.map(|(name, count)| (name.clone(), usize::from(*count).min(owners(name)) as u8));
        Replication::Per(counts.filter(|it| it.1 > 0).collect())
    }

    /// Cuts the slices into runs that share their preference lists in all of `rings`.
    pub fn arcs(rings: &[&Self]) -> Vec<RangeInclusive<Slice>> {
        let slices = rings.iter().flat_map(|ring| &ring.datacenters).flat_map(|it| &it.1.slices);
        let mut ends = Vec::from_iter(slices.copied().chain([Slice(u16::MAX)]));
        ends.sort();
        ends.dedup();
        let mut next = 0;
        let arc = |end: Slice| Slice(std::mem::replace(&mut next, end.0.wrapping_add(1)))..=end;
        ends.into_iter().map(arc).collect()
    }
}

impl Cluster {
    /// Splits a list that [`Ring::replicas`] gave.
    pub fn by_datacenter<'a>(&'a self, replicas: &'a [u16]) -> impl Iterator<Item = &'a [u16]> {
        replicas.chunk_by(|&a, &b| self.datacenter_of(a) == self.datacenter_of(b))
    }

    #[inline]
    pub fn datacenter_of(&self, member: u16) -> &Name {
        &self.members[usize::from(member)].placement.datacenter
    }
}

impl Circle {
    fn new(cluster: &Cluster, is_owner: impl Fn(&Member) -> bool) -> Self {
        let (mut points, mut sizes, mut rounds) = (Vec::new(), BTreeMap::new(), Vec::new());
        let mut racks = vec![0; cluster.members.len()];
        for (index, member) in cluster.members.iter().enumerate().filter(|it| is_owner(it.1)) {
            let (rack, size) = sizes.entry(&member.placement.rack).or_insert((index as u16, 0));
            rounds.resize(rounds.len().max(*size + 1), 0);
            rounds[*size] += 1;
            (racks[index], *size) = (*rack, *size + 1);
            points.extend((0..member.placement.virtual_nodes()).map(|number| {
                let mut name = [0; 12];
                name[..8].copy_from_slice(&member.seat.0.to_le_bytes());
                name[8..].copy_from_slice(&number.to_le_bytes());
                (Token::of(&name), member.seat, index as u16)
            }));
        }
        points.sort_unstable();
        let lists = vec![OnceLock::new(); points.len() + 1];
        let (slices, owners) =
            points.into_iter().map(|(token, _, owner)| (token.slice(), owner)).unzip();
        Self { slices, owners, lists, owner_count: rounds.iter().sum(), racks, rounds }
    }

    #[inline]
    fn replicas(&self, slice: Slice, count: u8) -> Replicas {
        let count = usize::from(count).min(self.owner_count);
        let start = match self.owner_count {
            1 => 0,
            _ => self.slices.partition_point(|&other| other < slice),
        };
        if count > REMEMBERED {
            return self.walk(start, count);
        }
        let [first, second, third] = *self.lists[start].get_or_init(|| {
            let list = self.walk(start, REMEMBERED.min(self.owner_count));
            std::array::from_fn(|at| list.get(at).copied().unwrap_or_default())
        });
        Replicas::inline_with_length([first, second, third, 0, 0, 0, 0, 0], count)
    }

    /// Clockwise from a position: the first node of each rack, then the second of each, and so on,
    /// up to `count`.
    fn walk(&self, start: usize, count: usize) -> Replicas {
        let (before, after) = self.owners.split_at(start);
        let mut replicas = Replicas::new();
        let rack = |member: &u16| self.racks[usize::from(*member)];
        for &racks in &self.rounds {
            let (first, end) = (replicas.len(), count.min(replicas.len() + racks));
            if first == end {
                break;
            }
            for owner in after.iter().chain(before) {
                if !replicas.contains(owner)
                    && replicas[first..].iter().all(|it| rack(it) != rack(owner))
                {
                    replicas.push(*owner);
                    if replicas.len() == end {
                        break;
                    }
                }
            }
        }
        replicas
    }
}

#[cfg(test)]
mod tests;

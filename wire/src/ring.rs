//! Which nodes hold a slice. It is a pure function of the members, shared with clients.

use std::ops::RangeInclusive;

use smallvec::SmallVec;

use crate::{Cluster, Ownership, Slice, Token};

const VIRTUAL_NODES: u32 = 256;

/// A preference list: indexes into [`Cluster::members`], first choice first.
pub type Replicas = SmallVec<[u16; 8]>;

#[derive(Clone, Debug)]
pub struct Ring {
    /// The virtual nodes' positions, ascending.
    tokens: Vec<Token>,
    /// The member at each of those positions.
    owners: Vec<u16>,
    owner_count: usize,
}

impl Ring {
    pub fn new(cluster: &Cluster) -> Self {
        let mut points = Vec::new();
        for (index, member) in cluster.members.iter().enumerate() {
            if member.ownership != Ownership::Member {
                continue;
            }
            points.extend((0..VIRTUAL_NODES).map(|number| {
                let mut name = [0; 12];
                name[..8].copy_from_slice(&member.id.0.to_le_bytes());
                name[8..].copy_from_slice(&number.to_le_bytes());
                (Token::of(&name), member.id, index as u16)
            }));
        }
        points.sort_unstable();
        let (tokens, owners) = points.into_iter().map(|(token, _, owner)| (token, owner)).unzip();
        Self { tokens, owners, owner_count: cluster.full_members().count() }
    }

    /// The first `count` distinct nodes clockwise from the slice's first token, or every node if
    /// there are fewer.
    #[inline]
    pub fn replicas(&self, slice: Slice, count: u8) -> Replicas {
        let count = usize::from(count).min(self.owner_count);
        let start = match self.owner_count {
            1 => 0,
            _ => self.tokens.partition_point(|&token| token < slice.first_token()),
        };
        let (before, after) = self.owners.split_at(start);
        let mut replicas = Replicas::new();
        for &owner in after.iter().chain(before) {
            if replicas.len() == count {
                break;
            }
            if !replicas.contains(&owner) {
                replicas.push(owner);
            }
        }
        replicas
    }

    /// How many nodes hold each row of a table that asks for `count`.
    pub fn copies(&self, count: u8) -> u8 {
        usize::from(count).min(self.owner_count) as u8
    }

    /// Cuts the ring into runs of slices that share their preference list.
    pub fn arcs(&self) -> impl Iterator<Item = RangeInclusive<Slice>> {
        let ends = self.tokens.iter().map(|token| token.slice()).chain([Slice(u16::MAX)]);
        let mut next = 0;
        ends.filter_map(move |end| {
            let first = Slice(u16::try_from(next).ok().filter(|&first| first <= end.0)?);
            next = u32::from(end.0) + 1;
            Some(first..=end)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ClusterId, Member, NodeId};

    fn cluster(nodes: u64) -> Cluster {
        let address = "127.0.0.1:1".parse().unwrap();
        let ownership = Ownership::Member;
        let member = |id| Member { id: NodeId(id), address, peer_address: address, ownership };
        let mut cluster = Cluster::found(ClusterId(1), member(1));
        cluster.members.extend((2..=nodes).map(member));
        cluster
    }

    fn placement(cluster: &Cluster) -> Vec<Vec<u64>> {
        let ring = Ring::new(cluster);
        let id = |&member: &u16| cluster.members[usize::from(member)].id.0;
        (0..=u16::MAX)
            .map(|slice| ring.replicas(Slice(slice), 3).iter().map(id).collect())
            .collect()
    }

    #[test]
    fn a_small_cluster_keeps_every_slice_on_every_node() {
        assert!(placement(&cluster(2)).iter().all(|ids| *ids == [1, 2] || *ids == [2, 1]));
    }

    #[test]
    fn placement_ignores_joiners_and_the_order_of_members() {
        let mut other = cluster(6);
        other.members[5].ownership = Ownership::Joining;
        other.members.reverse();
        assert!(placement(&cluster(5)) == placement(&other));
    }

    #[test]
    fn a_new_node_only_takes_slices_for_itself() {
        for (old, new) in placement(&cluster(5)).iter().zip(placement(&cluster(6))) {
            assert!(new.iter().all(|id| *id == 6 || old.contains(id)));
        }
    }

    #[test]
    fn sixty_nodes_share_the_ring_evenly() {
        let mut held = [0_u32; 60];
        placement(&cluster(60)).iter().flatten().for_each(|id| held[*id as usize - 1] += 1);
        let mean = f64::from(3 * Slice::COUNT) / 60.0;
        assert!(f64::from(*held.iter().max().unwrap()) < 1.15 * mean);
    }

    #[test]
    fn arcs_cover_the_ring_and_never_cross_a_change_of_replicas() {
        let ring = Ring::new(&cluster(7));
        let mut slices = (0..=u16::MAX).map(Slice);
        for arc in ring.arcs() {
            for slice in (arc.start().0..=arc.end().0).map(Slice) {
                assert_eq!(slices.next(), Some(slice));
                assert_eq!(ring.replicas(slice, 3), ring.replicas(*arc.start(), 3));
            }
        }
        assert_eq!(slices.next(), None);
    }

    /// Stored data is found through placement, so it may never change.
    #[test]
    fn placement_is_pinned() {
        let ids: Vec<u8> = placement(&cluster(5)).iter().flatten().map(|id| *id as u8).collect();
        assert_eq!(Token::of(&ids), Token(1_883_629_897_131_874_537));
    }
}

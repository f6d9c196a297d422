//! Which nodes hold a slice. It is a pure function of the members, shared with clients.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use crate::{Cluster, Ownership, Slice, Token};

/// A preference list: indexes into [`Cluster::members`], first choice first.
pub type Replicas = SmallVec<[u16; 8]>;

#[derive(Clone, Debug)]
pub struct Ring {
    /// The virtual nodes' positions, ascending.
    tokens: Vec<Token>,
    /// The member at each of those positions.
    owners: Vec<u16>,
    owner_count: usize,
    /// By member: a number for its rack.
    racks: Vec<u16>,
    /// How many racks have at least one owner, at least two, and so on.
    rounds: Vec<usize>,
}

impl Ring {
    pub fn new(cluster: &Cluster) -> Self {
        let (mut points, mut sizes, mut rounds) = (Vec::new(), BTreeMap::new(), Vec::new());
        let mut racks = vec![0; cluster.members.len()];
        for (index, member) in cluster.members.iter().enumerate() {
            if member.ownership != Ownership::Member {
                continue;
            }
            let (rack, size) = sizes.entry(&member.placement.rack).or_insert((index as u16, 0));
            rounds.resize(rounds.len().max(*size + 1), 0);
            rounds[*size] += 1;
            (racks[index], *size) = (*rack, *size + 1);
            points.extend((0..member.placement.virtual_nodes()).map(|number| {
                let mut name = [0; 12];
                name[..8].copy_from_slice(&member.id.0.to_le_bytes());
                name[8..].copy_from_slice(&number.to_le_bytes());
                (Token::of(&name), member.id, index as u16)
            }));
        }
        points.sort_unstable();
        let (tokens, owners) = points.into_iter().map(|(token, _, owner)| (token, owner)).unzip();
        Self { tokens, owners, owner_count: cluster.full_members().count(), racks, rounds }
    }

    /// Clockwise from the slice's first token: the first node of each rack, then the second of each,
    /// and so on, up to `count`. So a shorter list is the start of a longer one.
    #[inline]
    pub fn replicas(&self, slice: Slice, count: u8) -> Replicas {
        let count = usize::from(count).min(self.owner_count);
        let start = match self.owner_count {
            1 => 0,
            _ => self.tokens.partition_point(|&token| token < slice.first_token()),
        };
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
        let member = |id| Member {
            id: NodeId(id),
            address,
            peer_address: address,
            ownership,
            placement: Default::default(),
        };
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

    /// Each member's slices, over the mean.
    fn shares(cluster: &Cluster) -> Vec<f64> {
        let (ring, mut shares) = (Ring::new(cluster), vec![0.0; cluster.members.len()]);
        let mean = f64::from(3 * Slice::COUNT) / shares.len() as f64;
        for arc in ring.arcs() {
            let slices = f64::from(arc.end().0 - arc.start().0) + 1.0;
            ring.replicas(*arc.start(), 3)
                .iter()
                .for_each(|&it| shares[usize::from(it)] += slices / mean);
        }
        shares
    }

    fn with_racks(nodes: u64, racks: usize) -> Cluster {
        let mut cluster = cluster(nodes);
        for (index, member) in cluster.members.iter_mut().enumerate() {
            member.placement.rack = Some((index % racks).to_string().parse().unwrap());
        }
        cluster
    }

    #[test]
    fn sixty_nodes_share_the_ring_evenly() {
        for racks in [0, 3] {
            let fullest = |ring: u64| {
                let mut cluster = if racks == 0 { cluster(60) } else { with_racks(60, racks) };
                cluster.members.iter_mut().for_each(|member| member.id.0 += 1000 * ring);
                shares(&cluster).into_iter().fold(0.0, f64::max)
            };
            let mut fullest = Vec::from_iter((0..100).map(fullest));
            fullest.sort_by(f64::total_cmp);
            let (median, worst) = (fullest[50], fullest[99]);
            println!("{racks} racks: median {median:.3}, worst {worst:.3}");
            assert!(median <= 1.10 && worst <= 1.15, "{racks}: {median}, {worst}");
        }
    }

    #[test]
    fn twice_the_weight_holds_about_twice_the_slices() {
        let mut cluster = cluster(60);
        cluster.members[..10].iter_mut().for_each(|it| it.placement.weight = "2".parse().unwrap());
        let shares = shares(&cluster);
        let ratio = 5.0 * shares[..10].iter().sum::<f64>() / shares[10..].iter().sum::<f64>();
        assert!((1.85..2.1).contains(&ratio), "{ratio}");
    }

    #[test]
    fn replicas_are_spread_as_evenly_over_racks_as_they_can_be() {
        for (nodes, racks, count, most) in [(7, 3, 3, 1), (9, 3, 5, 2), (5, 2, 3, 2), (8, 5, 3, 1)]
        {
            let ring = Ring::new(&with_racks(nodes, racks));
            for slice in ring.arcs().map(|arc| *arc.start()) {
                let (replicas, mut held) = (ring.replicas(slice, count), vec![0; racks]);
                replicas.iter().for_each(|&member| held[usize::from(member) % racks] += 1);
                assert_eq!((replicas.len(), held.into_iter().max()), (count.into(), Some(most)));
                let all = ring.replicas(slice, u8::MAX);
                assert!(all.starts_with(&replicas) && all.len() == nodes as usize);
            }
        }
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
        let mut racked = with_racks(7, 2);
        racked.members[0].placement.weight = "1.3".parse().unwrap();
        let ids: Vec<u8> = placement(&racked).iter().flatten().map(|id| *id as u8).collect();
        assert_eq!(Token::of(&ids), Token(176_006_778_728_221_395));
    }
}

use super::*;
use crate::{ClusterId, Move, NodeId, Placement, shifts};

fn cluster(nodes: u64) -> Cluster {
    let address = "127.0.0.1:1".parse().unwrap();
    let member = |id| Member::new(NodeId(id), address, address);
    let mut cluster = Cluster::found(ClusterId(1), member(1));
    cluster.members.extend((2..=nodes).map(member));
    cluster
}

fn placement(cluster: &Cluster) -> Vec<Vec<u64>> {
    let ring = Ring::new(cluster);
    let id = |&member: &u16| cluster.members[usize::from(member)].id.0;
    (0..=u16::MAX).map(|slice| first(&ring, Slice(slice), 3).iter().map(id).collect()).collect()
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
    for arc in Ring::arcs(&[&ring]) {
        let slices = f64::from(arc.end().0 - arc.start().0) + 1.0;
        first(&ring, *arc.start(), 3)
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
            cluster.members.iter_mut().for_each(|member| member.seat.0 += 1000 * ring);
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
    for (nodes, racks, count, most) in [(7, 3, 3, 1), (9, 3, 5, 2), (5, 2, 3, 2), (8, 5, 3, 1)] {
        let ring = Ring::new(&with_racks(nodes, racks));
        for slice in Ring::arcs(&[&ring]).iter().map(|arc| *arc.start()) {
            let (replicas, mut held) = (first(&ring, slice, count), vec![0; racks]);
            replicas.iter().for_each(|&member| held[usize::from(member) % racks] += 1);
            assert_eq!((replicas.len(), held.into_iter().max()), (count.into(), Some(most)));
            let all = first(&ring, slice, u8::MAX);
            assert!(all.starts_with(&replicas) && all.len() == nodes as usize);
        }
    }
}

#[test]
fn arcs_cover_the_ring_and_never_cross_a_change_of_replicas() {
    let ring = Ring::new(&cluster(7));
    let mut slices = (0..=u16::MAX).map(Slice);
    for arc in Ring::arcs(&[&ring]) {
        for slice in (arc.start().0..=arc.end().0).map(Slice) {
            assert_eq!(slices.next(), Some(slice));
            assert_eq!(first(&ring, slice, 3), first(&ring, *arc.start(), 3));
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

fn first(ring: &Ring, slice: Slice, count: u8) -> Replicas {
    ring.replicas_in(&Placement::default().datacenter, slice, count)
}

fn newcomer() -> Member {
    let address = "127.0.0.1:2".parse().unwrap();
    Member::new(NodeId(99), address, address)
}

#[test]
fn a_join_moves_little_more_than_a_fair_share_and_only_to_the_joiner() {
    for nodes in [3, 4, 9, 59] {
        let (before, mut after) = (cluster(nodes), cluster(nodes));
        after.admit(&newcomer(), None).unwrap();
        let gains =
            Vec::from_iter(shifts(&before, &after, None).into_iter().filter(|it| it.gains > 0.0));
        assert!(gains.len() == 1 && gains[0].gains <= 1.2 * 3.0 / (nodes + 1) as f64, "{gains:?}");
    }
}

#[test]
fn a_replacement_gets_exactly_the_slices_of_the_node_that_it_replaces() {
    let (before, mut after) = (cluster(7), cluster(7));
    after.admit(&newcomer(), Some(NodeId(3))).unwrap();
    after.moving.push(Move::Join { node: NodeId(99), replaces: Some(NodeId(3)) });
    after.finish_moves();
    let renamed =
        |ids: &Vec<u64>| Vec::from_iter(ids.iter().map(|&id| if id == 3 { 99 } else { id }));
    assert!(placement(&before).iter().map(renamed).eq(placement(&after)));
}

#[test]
fn another_datacenter_changes_nothing_in_this_one() {
    let mut both = cluster(9);
    both.members[5..].iter_mut().for_each(|it| it.placement.datacenter = "far".parse().unwrap());
    assert!(placement(&both) == placement(&cluster(5)));
    let replicas = Ring::new(&both).replicas(Slice(7), &"dc1=3,far=2".parse().unwrap());
    assert_eq!(Vec::from_iter(both.by_datacenter(&replicas).map(<[u16]>::len)), [3, 2]);
}

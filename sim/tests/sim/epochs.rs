//! Nodes agree on one sequence of epochs.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures_lite::future::zip;
use futures_util::future::join_all;
use ringkv_client::{ErrorKind, GetOptions, TableSpec, WriteOptions};
use ringkv_env::Core;
use ringkv_sim::{Fault, Nemesis, Probe};
use ringkv_wire::message::{Admin, Answer, FailureKind, Operation};
use ringkv_wire::{Cluster, Epoch};

use crate::*;

fn create(spec: TableSpec) -> Operation {
    Operation::Admin(Box::new(Admin::CreateTable(spec)))
}

/// The epoch that every node comes to hold.
async fn agreed(bed: &Testbed<'_>) -> Cluster {
    let deadline = bed.world.now() + 30 * SECOND;
    loop {
        let describe = async |node: Node| bed.probe(&node).await.describe().await.unwrap();
        let held = join_all(bed.nodes().into_iter().map(describe)).await;
        if held.iter().all(|cluster| *cluster == held[0]) {
            return held[0].clone();
        }
        assert!(bed.world.now() < deadline, "the nodes still differ: {held:?}");
        bed.world.sleep(SECOND).await;
    }
}

#[test]
fn a_name_created_on_both_sides_of_a_partition_makes_one_table() {
    scenario(10, async |bed| {
        let nodes = bed.form(5).await;
        let machines: Vec<_> = nodes.iter().map(|node| node.machine().clone()).collect();
        bed.world.network().partition(&machines[..2], &machines[2..]);
        let ask = async |node: usize, replicas: u8| {
            let spec = TableSpec { replicas: replicas.into(), ..TableSpec::new("carts") };
            bed.probe(&nodes[node]).await.call(create(spec), &[]).await.unwrap()
        };
        let (minority, majority) = zip(ask(0, 1), ask(4, 2)).await;
        assert!(matches!(minority, Answer::Failed(it) if it.kind == FailureKind::Unavailable));
        assert_eq!(majority, Answer::Done);

        bed.heal().await;
        let cluster = agreed(bed).await;
        assert_eq!(cluster.tables.len(), 2);
        assert_eq!(cluster.table_named("carts").unwrap().spec.replicas.total(), 2);
    });
}

#[test]
fn no_two_nodes_ever_hold_different_clusters_for_one_epoch() {
    use Fault::*;
    let contested = scenario(60, async |bed| {
        let (world, random) = (bed.world, bed.world.random());
        let nodes = bed.form(random.within(2..=5)).await;
        let (env, end) = (world.add_machine().core(), world.now() + 3 * SECOND);
        let seen = RefCell::new(BTreeMap::<Epoch, Cluster>::new());
        let answers = RefCell::new(Vec::new());

        let attempt = async |node: &Node| {
            let mut probe = Probe::open(&env, node.address()).await.ok()?;
            let held = probe.describe().await.ok()?;
            assert_eq!(*seen.borrow_mut().entry(held.epoch).or_insert(held.clone()), held);
            let name = format!("t{}", random.bits());
            let answer = probe.call(create(TableSpec::new(&name)), &[]).await.ok()?;
            answers.borrow_mut().push((name, answer));
            Some(())
        };
        let propose = async |node: &Node| {
            while world.now() < end {
                env.before(env.now() + SECOND, attempt(node)).await;
                world.sleep(random.duration(MILLISECOND..=200 * MILLISECOND)).await;
            }
        };
        let faults = [PowerCut, PowerCutOfAll, Kill, Partition, Delay, Reset, FailedDiskCall];
        let clients = [bed.client()];
        let nemesis = Nemesis::new(bed, &clients, faults.into());
        zip(join_all(nodes.iter().map(propose)), nemesis.run(end)).await;
        bed.heal().await;

        // A decided epoch may be known to nobody until the next change brings it out.
        world.sleep(5 * SECOND).await;
        clients[0].call(Request::CreateTable(&TableSpec::new("last"))).await.unwrap();
        let last = agreed(bed).await;
        assert!(seen.take().values().all(|earlier| last.tables.starts_with(&earlier.tables)));
        let mut was_unknown = false;
        for (name, answer) in answers.take() {
            match answer {
                Answer::Failed(it) if it.kind == FailureKind::Unknown => was_unknown = true,
                answer => assert_eq!(last.table_named(&name).is_ok(), answer == Answer::Done),
            }
        }
        was_unknown && last.tables.len() > 10
    });
    assert_reached(contested);
}

#[test]
fn a_table_made_again_starts_empty_even_for_a_node_and_a_client_that_missed_the_drop() {
    scenario(10, async |bed| {
        let (([a, _, c], admin), client) = (three_nodes(bed).await, bed.client());
        let spec = TableSpec::new("carts");
        let write = WriteOptions { table: "carts", ..write_at(Level::All) };
        let read = GetOptions { table: "carts", ..Default::default() };
        admin.call(Request::CreateTable(&spec)).await.unwrap();
        client.put_with("k", "old", write).await.unwrap();

        c.stop().await;
        admin.call(Request::DropTable("carts")).await.unwrap();
        assert_eq!(kind(admin.get_with("k", read).await), Some(ErrorKind::Invalid));
        admin.call(Request::CreateTable(&spec)).await.unwrap();
        c.serve().await.unwrap();
        assert_eq!(client.get_with("k", read).await, Ok(None));

        client.put_with("other", "new", write).await.unwrap();
        admin.call(Request::Compact(a.id())).await.unwrap();
        bed.nodes().iter().for_each(Node::power_cut);
        bed.heal().await;
        assert_eq!(admin.get_with("k", read).await, Ok(None));
        assert_holds(admin.get_with("other", read).await, "new");
    });
}

//! Siblings, counters and sets lose nothing, and count nothing twice.

use futures_lite::future::zip;
use futures_util::future::join_all;
use ringkv_client::{Change, Conflicts, Entry, TableSpec};

use crate::deletes::age;
use crate::*;

const TABLE: &str = "t";

async fn create(client: &Client, conflicts: Conflicts) {
    let spec = TableSpec { conflicts, grace: SECOND, ..TableSpec::new(TABLE) };
    client.call(Request::CreateTable(&spec)).await.unwrap();
}

fn at(level: Level) -> WriteOptions<'static> {
    WriteOptions { table: TABLE, ..write_at(level) }
}

async fn change(client: &Client, change: &Change, level: Level) -> Result<(), Error> {
    client.call(Request::Update { key: b"k", change, options: at(level) }).await.map(drop)
}

async fn read(client: &Client, level: Level) -> Option<Entry> {
    let options = GetOptions { table: TABLE, ..read_at(level) };
    client.call(Request::Get { key: b"k", options }).await.unwrap().into_entry()
}

fn members(add: &[&str], remove: &[&str]) -> Change {
    let [add, remove] =
        [add, remove].map(|list| list.iter().map(|it| it.as_bytes().into()).collect());
    Change::Members { add, remove }
}

#[test]
fn concurrent_writes_become_siblings_and_a_context_replaces_only_what_it_saw() {
    scenario(10, async |bed| {
        let ((_, first), second) = (three_nodes(bed).await, bed.client());
        create(&first, Conflicts::Siblings).await;
        first.put_with("k", "base", at(Level::Quorum)).await.unwrap();
        let context = read(&first, Level::Quorum).await.unwrap().context();
        let options = WriteOptions { context: context.as_ref(), ..at(Level::Quorum) };
        assert_eq!(
            zip(first.put_with("k", "a", options), second.put_with("k", "b", options)).await,
            (Ok(()), Ok(()))
        );
        first.call(Request::Delete { key: b"k", options }).await.unwrap();
        let mut siblings = read(&second, Level::Quorum).await.unwrap().siblings();
        siblings.sort();
        assert_eq!(siblings, ["a", "b"]);
        assert_eq!(kind(first.put_with("other", "v", options).await), Some(ErrorKind::Invalid));
    });
}

#[test]
fn a_sibling_expires_alone() {
    scenario(3, async |bed| {
        let (_, client) = three_nodes(bed).await;
        create(&client, Conflicts::Siblings).await;
        for (value, seconds) in [("brief", 1), ("longer", 3)] {
            client
                .put_with(
                    "k",
                    value,
                    WriteOptions { ttl: Some(seconds * SECOND), ..at(Level::All) },
                )
                .await
                .unwrap();
        }
        bed.world.sleep(2 * SECOND).await;
        assert_eq!(read(&client, Level::Quorum).await.unwrap().siblings(), ["longer"]);
        assert_eq!(age(bed, &client).await, 3);
        assert_eq!(read(&client, Level::All).await, None);
    });
}

#[test]
fn a_value_written_after_a_purge_is_not_swallowed_by_a_copy_of_the_old_delete() {
    scenario(20, async |bed| {
        let ([a, b, _], client) = three_nodes(bed).await;
        create(&client, Conflicts::Siblings).await;
        client.put_with("k", "first", at(Level::All)).await.unwrap();
        let stale = read(&client, Level::All).await.unwrap().context();
        for _ in 0..8 {
            client.put_with("k", "old", at(Level::All)).await.unwrap();
        }
        client.call(Request::Delete { key: b"k", options: at(Level::All) }).await.unwrap();
        bed.world.sleep(2 * SECOND).await;
        bed.on_every_node(&client, Request::Repair).await;
        for node in [a, b] {
            client.call(Request::Compact(node.id())).await.unwrap();
        }
        assert_eq!(client.total(|report| report.purged_rows).await, 2);
        for _ in 0..4 {
            client
                .put_with("k", "new", WriteOptions { context: stale.as_ref(), ..at(Level::Quorum) })
                .await
                .unwrap();
        }
        assert_eq!(read(&client, Level::All).await.unwrap().siblings(), ["new"; 4]);
    });
}

#[test]
fn a_node_restored_from_an_old_copy_loses_no_increment() {
    scenario(10, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        create(&client, Conflicts::Counter).await;
        let count_to_ten = async || {
            assert!(
                join_all((0..10).map(|_| change(&client, &Change::Increment(1), Level::All)))
                    .await
                    .iter()
                    .all(Result::is_ok)
            )
        };
        count_to_ten().await;
        let (node, drive) = (&nodes[0], nodes[0].machine().drive());
        let image = drive.image();
        count_to_ten().await;
        node.stop().await;
        drive.restore(&image);
        node.serve().await.unwrap();
        bed.world.sleep(SECOND).await;
        count_to_ten().await;
        assert_eq!(read(&client, Level::All).await.unwrap().count(), Some(30));
    });
}

#[test]
fn a_key_updated_through_sixty_restarts_converges_and_repair_then_moves_nothing() {
    scenario(1, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        create(&client, Conflicts::Counter).await;
        for node in nodes.iter().cycle().take(60) {
            change(&client, &Change::Increment(1), Level::Quorum).await.unwrap();
            node.stop().await;
            node.serve().await.unwrap();
            bed.world.sleep(SECOND).await;
        }
        bed.on_every_node(&client, Request::Repair).await;
        let sent = client.total(|it| it.repair.rows_sent).await;
        bed.on_every_node(&client, Request::Repair).await;
        assert_eq!(client.total(|it| it.repair.rows_sent).await, sent);
        let entry = client.agreed(TABLE, b"k", &[]).await.unwrap().unwrap();
        println!("its clock has {} bytes", entry.context().unwrap().size());
        assert_eq!(entry.count(), Some(60));
    });
}

#[test]
fn a_removed_member_stays_removed_through_repair_and_a_concurrent_add_survives() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes_with(bed, without_hints).await;
        create(&client, Conflicts::Set).await;
        change(&client, &members(&["x", "y"], &[]), Level::All).await.unwrap();
        let context = read(&client, Level::All).await.unwrap().context();
        zip(b.stop(), c.stop()).await;
        let options = WriteOptions { context: context.as_ref(), ..at(Level::One) };
        let removal = Request::Update { key: b"k", change: &members(&[], &["x", "y"]), options };
        bed.client().call(removal).await.unwrap();
        a.stop().await;
        b.serve().await.unwrap();
        bed.world.sleep(2 * SECOND).await;
        change(&bed.client(), &members(&["y"], &[]), Level::One).await.unwrap();
        bed.heal().await;
        assert_converges(bed, &client, (TABLE, "k"), Some(r#"["y"]"#)).await;
    });
}

#[test]
fn an_increment_whose_answer_is_lost_is_unknown_and_counts_once() {
    scenario(10, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        create(&client, Conflicts::Counter).await;
        change(&client, &Change::Increment(1), Level::All).await.unwrap();
        nodes.iter().for_each(|node| bed.world.network().cut(node.machine(), client.machine()));
        let heal = async {
            bed.world.sleep(SECOND).await;
            nodes
                .iter()
                .for_each(|node| bed.world.network().reset(node.machine(), client.machine()));
            bed.heal().await;
        };
        assert_eq!(
            kind(zip(change(&client, &Change::Increment(10), Level::Quorum), heal).await.0),
            Some(ErrorKind::Unknown)
        );
        let count = read(&bed.client(), Level::All).await.unwrap().count();
        assert!(matches!(count, Some(1 | 11)), "{count:?}");
    });
}

#[test]
fn a_delete_is_refused_by_a_replica_that_has_not_seen_what_it_should_remove() {
    scenario(5, async |bed| {
        let ([a, b, c], client) = three_nodes_with(bed, without_hints).await;
        create(&client, Conflicts::Siblings).await;
        c.stop().await;
        client.put_with("k", "old", at(Level::Quorum)).await.unwrap();
        let context = read(&client, Level::Quorum).await.unwrap().context();
        zip(a.stop(), b.stop()).await;
        c.serve().await.unwrap();
        bed.world.sleep(2 * SECOND).await;
        for context in [context.as_ref(), None] {
            let delete =
                Request::Delete { key: b"k", options: WriteOptions { context, ..at(Level::One) } };
            assert_eq!(kind(bed.client().call(delete).await), Some(ErrorKind::Refused));
        }
        bed.heal().await;
        bed.world.sleep(2 * SECOND).await;
        let options = WriteOptions { context: context.as_ref(), ..at(Level::One) };
        bed.client().call(Request::Delete { key: b"k", options }).await.unwrap();
        assert_converges(bed, &client, (TABLE, "k"), None).await;
    });
}

//! A deleted row never returns, and yet deletes are purged.

use ringkv_client::TableSpec;
use ringkv_env::PlantedBug;

use ringkv_wire::message::{Admin, Answer, Operation, Stamping};

use crate::*;

pub(crate) const BRIEF: &str = "brief";
const ROW: (&str, &str) = (BRIEF, "k");
/// Many times the table's grace, and long enough for a node to be found DOWN.
const AGES: Duration = Duration::from_secs(20);

pub(crate) fn write(level: Level) -> WriteOptions<'static> {
    WriteOptions { table: BRIEF, ..write_at(level) }
}

pub(crate) async fn create_table(client: &Client) {
    let spec = TableSpec { grace: SECOND, ..TableSpec::new(BRIEF) };
    client.call(Request::CreateTable(&spec)).await.unwrap();
}

pub(crate) async fn delete(client: &Client, level: Level) {
    client.call(Request::Delete { key: b"k", options: write(level) }).await.unwrap();
}

/// Does all that leads to a purge, and gives the number of copies purged so far.
pub(crate) async fn age(bed: &Testbed<'_>, client: &Client) -> u64 {
    bed.world.sleep(AGES).await;
    bed.on_every_node(client, Request::Repair).await;
    bed.on_every_node(client, Request::Compact).await;
    client.total(|report| report.purged_rows).await
}

/// Says whether the row came back.
async fn delete_while_a_replica_is_away(bed: &Testbed<'_>) -> bool {
    let ([.., c], client) = three_nodes_with(bed, without_hints).await;
    create_table(&client).await;
    client.put_with("k", "v", write(Level::All)).await.unwrap();
    bed.world.sleep(SECOND).await;
    c.stop().await;
    delete(&client, Level::Quorum).await;
    let purged_early = age(bed, &client).await;
    assert!(client.status().await.unwrap().warnings.concat().contains("holds back the purge"));
    c.serve().await.unwrap();
    let purged = age(bed, &client).await;
    let read = client.get_with("k", GetOptions { table: BRIEF, ..read_at(Level::All) }).await;
    assert!(read != Ok(None) || (purged_early, purged) == (0, 3));
    read != Ok(None)
}

#[test]
fn a_delete_is_purged_only_once_every_replica_has_it() {
    scenario(5, async |bed| assert!(!delete_while_a_replica_is_away(bed).await));
}

#[test]
fn a_purge_that_waits_for_no_dead_replica_is_caught() {
    scenario(2, async |bed| {
        bed.world.plant(PlantedBug::PurgeWithoutEveryReplica);
        assert!(delete_while_a_replica_is_away(bed).await);
    });
}

/// Leaves hints of the row on nodes that are not its replicas, and cuts those off.
async fn strand_hints(bed: &Testbed<'_>, level: Level) -> Client {
    bed.form(5).await;
    let client = bed.client();
    create_table(&client).await;
    let (owners, others) = owners_and_others(bed, &client, "k").await;
    let away = &owners[..if level == Level::Quorum { 1 } else { 2 }];
    for owner in away {
        owner.stop().await;
    }
    let timestamp = Timestamp(others[0].machine().wall_micros());
    let row = RowFields { table: TableId(2), key: b"k", timestamp, ..Default::default() }
        .encode()
        .unwrap();
    let put = Operation::Write { level: Some(level), stamping: Stamping::Fresh };
    let answer = bed.probe(&others[0]).await.call(put, row.view().bytes()).await;
    assert!(matches!(answer, Ok(Answer::Done | Answer::Sloppy)), "{answer:?}");
    others.iter().for_each(|holder| isolate(bed, holder));
    for owner in away {
        owner.serve().await.unwrap();
    }
    client
}

#[test]
fn a_stranded_hint_never_outlives_the_delete() {
    for level in [Level::Quorum, Level::SloppyQuorum] {
        scenario(5, async |bed| {
            let client = strand_hints(bed, level).await;
            delete(&client, Level::All).await;
            age(bed, &client).await;
            bed.heal().await;
            age(bed, &client).await;
            assert_eq!(age(bed, &client).await, 3);
            assert_eq!(client.total(|report| report.hint_bytes).await, 0);
            assert_converges(bed, &client, ROW, None).await;
        });
    }
}

#[test]
fn a_stranded_hint_never_enters_a_table_made_again() {
    scenario(5, async |bed| {
        let client = strand_hints(bed, Level::SloppyQuorum).await;
        let (owners, _) = owners_and_others(bed, &client, "k").await;
        let spec = TableSpec { grace: SECOND, ..TableSpec::new(BRIEF) };
        for change in [Admin::DropTable { name: BRIEF.into() }, Admin::CreateTable(spec)] {
            let answer =
                bed.probe(&owners[0]).await.call(Operation::Admin(change.into()), &[]).await;
            assert_eq!(answer, Ok(Answer::Done));
        }
        bed.heal().await;
        age(bed, &client).await;
        assert_eq!(client.total(|report| report.hint_bytes).await, 0);
        assert_converges(bed, &client, ROW, None).await;
    });
}

#[test]
fn a_write_from_before_a_purged_delete_is_refused_after_restarts_too() {
    scenario(5, async |bed| {
        let ((nodes, client), slow) = (three_nodes(bed).await, bed.client());
        create_table(&client).await;
        let timestamp = Some(Timestamp(client.machine().wall_micros()));
        delete(&client, Level::All).await;
        assert_eq!(age(bed, &client).await, 3);
        nodes.iter().for_each(Node::power_cut);
        bed.heal().await;
        let late = bed
            .client()
            .put_with("k", "late", WriteOptions { timestamp, ..write(Level::One) })
            .await;
        assert_eq!(kind(late), Some(ErrorKind::Invalid));
        // The library's own stamp is raised instead.
        slow.machine().set_clock_skew(-4_000_000);
        slow.put_with("k", "slow", write(Level::Quorum)).await.unwrap();
        assert_converges(bed, &slow, ROW, Some("slow")).await;
    });
}

#[test]
fn a_replica_that_loses_a_delete_which_the_others_have_purged_does_not_revive_the_row() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        create_table(&client).await;
        client.put_with("k", "v", write(Level::All)).await.unwrap();
        client.call(Request::Flush(c.id())).await.unwrap();
        let before = c.machine().drive().files();
        delete(&client, Level::All).await;
        client.call(Request::Flush(c.id())).await.unwrap();
        bed.world.sleep(2 * SECOND).await;
        bed.on_every_node(&client, Request::Repair).await;
        for node in [a, b] {
            client.call(Request::Compact(node.id())).await.unwrap();
        }
        assert_eq!(client.total(|report| report.purged_rows).await, 2);

        c.stop().await;
        let mut newer = c.machine().drive().files();
        newer.retain(|file| {
            !before.contains(file) && file.0.extension().is_some_and(|it| it == "sst")
        });
        c.machine().drive().remove_file(&newer[0].0);
        c.serve().await.unwrap();
        assert_converges(bed, &client, ROW, None).await;
    });
}

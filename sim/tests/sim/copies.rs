//! An old copy of a node's directory never passes for the node.

use crate::*;

const MINUTE: Duration = Duration::from_secs(60);

async fn assert_stops(bed: &Testbed<'_>, node: &Node) {
    let exit = async || node.exit().ok_or_else(|| "it still runs".to_owned());
    assert_says(bed.eventually(5 * SECOND, exit).await.unwrap(), "old copy");
}

#[test]
fn a_copy_from_before_a_restart_hides_no_write_and_stays_refused() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes_with(bed, without_hints).await;
        settle(bed, &client).await;
        bed.world.sleep(5 * SECOND).await;
        c.stop().await;
        let copy = c.machine().drive().image();
        c.serve().await.unwrap();
        bed.world.sleep(SECOND).await;
        b.power_cut();
        client.put("k", "v").await.unwrap();

        c.stop().await;
        c.machine().drive().restore(&copy);
        // The one that missed the write must remember across its own crash.
        a.stop().await;
        b.start();
        c.start();
        assert_holds_or_fails(client.get("k").await, "v");
        assert_stops(bed, &c).await;
        c.machine().drive().restore(&copy);
        assert_says(c.serve().await, "old copy");
        b.stop().await;
        assert_says(c.serve().await, "old copy");
    });
}

#[test]
fn a_copy_of_a_crashed_node_revives_no_deleted_row_unless_it_is_accepted() {
    scenario(3, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        deletes::create_table(&client).await;
        client.put_with("k", "v", deletes::write(Level::All)).await.unwrap();
        c.power_cut();
        let copy = c.machine().drive().image();
        c.serve().await.unwrap();
        deletes::delete(&client, Level::All).await;
        bed.world.sleep(MINUTE).await;
        assert_eq!(deletes::age(bed, &client).await, 3);

        [&a, &b, &c].into_iter().for_each(Node::power_cut);
        c.machine().drive().restore(&copy);
        [&a, &b, &c].into_iter().for_each(Node::start);
        assert_stops(bed, &c).await;
        let options = GetOptions { table: deletes::BRIEF, ..GetOptions::default() };
        assert_eq!(client.get_with("k", options).await, Ok(None));

        for is_accepted in [true, false] {
            c.config().accepts_old_copy = is_accepted;
            c.serve().await.unwrap();
            client.put_with("other", "v", write_at(Level::All)).await.unwrap();
            assert!(c.stop().await);
        }
    });
}

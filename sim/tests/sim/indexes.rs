//! An index agrees with its rows, and does not keep what is stale.

use ringkv_client::{PageOptions, Rows, TableSpec};

use crate::deletes::age;
use crate::*;

const TABLE: &str = "t";

async fn put(
    client: &Client,
    key: &str,
    term: &str,
    options: WriteOptions<'_>,
) -> Result<(), Error> {
    client
        .put_with(
            key,
            term,
            WriteOptions { table: TABLE, index: &[("isin", term.as_bytes())], ..options },
        )
        .await
}

async fn find(client: &Client, term: &str) -> Vec<String> {
    let (rows, options) = (
        Rows::Term { name: "isin", term: term.as_bytes() },
        PageOptions { table: TABLE, limit: 7, ..Default::default() },
    );
    let entries = client.list(5 * SECOND, rows, options).await.unwrap();
    let mut keys: Vec<_> =
        entries.iter().map(|entry| entry.key().escape_ascii().to_string()).collect();
    keys.sort();
    keys
}

/// How many rows and entries each replica holds, dead ones too.
async fn copies(bed: &Testbed<'_>, client: &Client) -> u64 {
    let before = client.total(|it| it.repair.rows_compared).await;
    bed.on_every_node(client, Request::Repair).await;
    (client.total(|it| it.repair.rows_compared).await - before) / 3
}

async fn setup(bed: &Testbed<'_>) -> ([Node; 3], Client) {
    let (nodes, client) = three_nodes_with(bed, without_hints).await;
    client
        .call(Request::CreateTable(&TableSpec { grace: SECOND, ..TableSpec::new(TABLE) }))
        .await
        .unwrap();
    (nodes, client)
}

#[test]
fn entries_of_changed_deleted_and_expired_rows_are_never_shown_and_are_swept_away() {
    scenario(5, async |bed| {
        let ((_, client), all) = (setup(bed).await, write_at(Level::All));
        let keys: Vec<_> = (10..50).map(|number| format!("k{number}")).collect();
        for key in &keys {
            put(&client, key, "old", all).await.unwrap();
        }
        assert_eq!(find(&client, "old").await, keys);
        for key in &keys[..30] {
            put(&client, key, "new", all).await.unwrap();
        }
        client
            .call(Request::Delete { key: b"k49", options: WriteOptions { table: TABLE, ..all } })
            .await
            .unwrap();
        put(&client, "k48", "unread", WriteOptions { ttl: Some(SECOND), ..all }).await.unwrap();
        assert_eq!(
            (find(&client, "old").await, find(&client, "new").await),
            (keys[30..38].into(), keys[..30].into())
        );

        for _ in 0..3 {
            age(bed, &client).await;
        }
        assert_eq!(copies(bed, &client).await, 2 * 38);
        assert_eq!(
            (
                find(&client, "old").await.len(),
                find(&client, "new").await.len(),
                find(&client, "unread").await.len()
            ),
            (8, 30, 0)
        );
    });
}

#[test]
fn a_lookup_between_an_entry_and_its_row_does_not_take_the_entry_away() {
    scenario(30, async |bed| {
        let ((_, writer), reader) = (setup(bed).await, bed.client());
        put(&writer, "k", "old", write_at(Level::All)).await.unwrap();
        find(&reader, "new").await;
        let look = async {
            bed.world.sleep(bed.world.random().duration(Duration::ZERO..=2 * MILLISECOND)).await;
            find(&reader, "new").await
        };
        futures_lite::future::zip(put(&writer, "k", "new", Default::default()), look)
            .await
            .0
            .unwrap();
        bed.world.sleep(SECOND).await;
        assert_eq!(find(&reader, "new").await, ["k"]);
    });
}

#[test]
fn the_sweep_makes_again_an_entry_that_was_lost_with_its_only_disk() {
    let lost = scenario(20, async |bed| {
        bed.form_with(5, without_hints).await;
        let client = bed.client();
        client
            .call(Request::CreateTable(&TableSpec { replicas: 1.into(), ..TableSpec::new(TABLE) }))
            .await
            .unwrap();
        let (owners, others) = (client.replicas(TABLE, b"k").await.unwrap(), bed.nodes());
        let others: Vec<_> = others.iter().filter(|node| node.id() != owners[0]).collect();
        bed.world.sleep(SECOND).await;
        let images: Vec<_> = others.iter().map(|node| node.machine().drive().image()).collect();
        put(&client, "k", "x", Default::default()).await.unwrap();
        for (node, image) in others.iter().zip(&images) {
            node.stop().await;
            node.machine().drive().restore(image);
        }
        bed.heal().await;
        bed.world.sleep(5 * SECOND).await;
        let was_lost = find(&client, "x").await.is_empty();
        bed.on_every_node(&client, Request::Repair).await;
        assert_eq!(find(&client, "x").await, ["k"]);
        was_lost
    });
    assert_reached(lost);
}

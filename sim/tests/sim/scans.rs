//! Scans give what a plain map would, in pages of bounded work.

use std::collections::BTreeMap;

use ringkv_client::core::Output;
use ringkv_client::{BatchRow, PageOptions, Range, Rows};

use crate::*;

#[test]
fn scans_equal_a_map_though_a_replica_missed_writes_and_rows_lie_in_many_files() {
    scenario(20, async |bed| {
        let (random, mut model) = (bed.world.random(), BTreeMap::new());
        let (nodes, client) =
            (bed.form_with(random.within(3..=4), without_hints).await, bed.client());
        for step in 0..60 {
            if step % 20 == 5 {
                bed.heal().await;
                random.pick(&nodes).stop().await;
            }
            let key = *random.pick(&["p", "p", "p", "q", "p\0"]);
            let draw = |_| {
                let value =
                    (!random.one_in(4)).then(|| vec![step; *random.pick(&[0, 20, 20, 700])]);
                (random.within(0..=300).to_string().into_bytes(), value)
            };
            let writes: Vec<_> = (0..random.within(1..=30)).map(draw).collect();
            let rows = &Vec::from_iter(writes.iter().map(|(sort, value)| BatchRow {
                sort,
                value: value.as_deref(),
                index: &[],
            }));
            let batch = async || {
                client
                    .call(Request::Batch { key: key.as_bytes(), rows, options: Default::default() })
                    .await
            };
            bed.eventually(10 * SECOND, batch).await.unwrap();
            model.extend(
                writes.into_iter().map(|(sort, value)| ((key.as_bytes().to_vec(), sort), value)),
            );
        }
        bed.heal().await;
        let live = || model.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let list = async |rows: Rows<'_>| {
            let options = PageOptions { limit: *random.pick(&[1, 9, 1000]), ..Default::default() };
            let entries = client.list(5 * SECOND, rows, options).await.unwrap();
            Vec::from_iter(
                entries
                    .iter()
                    .map(|it| ((it.key().to_vec(), it.sort().to_vec()), it.value.to_vec())),
            )
        };
        for _ in 0..10 {
            let [from, to] = [(); 2].map(|()| random.within(0..=99).to_string().into_bytes());
            let (from, to) = (
                if random.one_in(2) { &from[..] } else { &[] },
                random.one_in(2).then_some(&to[..]),
            );
            let reverse = random.one_in(2);
            let mut expected: Vec<_> = live()
                .filter(|((key, sort), _)| {
                    key == b"p" && from <= &sort[..] && to.is_none_or(|to| &sort[..] < to)
                })
                .collect();
            if reverse {
                expected.reverse();
            }
            assert_eq!(
                list(Rows::Partition { key: b"p", range: Range { from, to, reverse } }).await,
                expected
            );
        }
        let mut all = Vec::new();
        for part in 0..3 {
            all.extend(list(Rows::Table { part, parts: 3 }).await);
        }
        all.sort();
        assert_eq!(all, Vec::from_iter(live()));
    });
}

#[test]
fn a_long_run_of_deletes_is_crossed_in_empty_pages() {
    scenario(1, async |bed| {
        let (_, client) =
            three_nodes_with(bed, |it| it.engine = ringkv_engine::Options::with_memory(16 << 20))
                .await;
        let sorts: Vec<_> = (0..20_000_u32).map(u32::to_be_bytes).collect();
        let row = |sort| BatchRow {
            sort: AsRef::as_ref(sort),
            value: (sort == &sorts[19_999]).then_some(b"live"),
            index: &[],
        };
        let rows = &Vec::from_iter(sorts.iter().map(row));
        client.call(Request::Batch { key: b"p", rows, options: Default::default() }).await.unwrap();
        let (rows, options) = (
            Rows::Partition { key: b"p", range: Range::default() },
            PageOptions { limit: 1, ..Default::default() },
        );
        let first = client.call(Request::Page { rows, options }).await.unwrap();
        assert!(
            matches!(first, Output::Page(page) if page.entries.is_empty() && page.cursor.is_some())
        );
        assert_eq!(client.list(5 * SECOND, rows, options).await.unwrap()[0].value, "live");
    });
}

#[test]
fn a_ttl_runs_by_the_clusters_clock_and_an_expired_row_never_uncovers_an_older_one() {
    scenario(5, async |bed| {
        let ((_, client), wrong) = (three_nodes(bed).await, bed.client());
        wrong.machine().set_clock_skew(*bed.world.random().pick(&[-1, 1]) * 86_400_000_000);
        client.put_with("k", "for ever", write_at(Level::All)).await.unwrap();
        bed.on_every_node(&client, Request::Flush).await;
        wrong
            .put_with("k", "brief", WriteOptions { ttl: Some(3 * SECOND), ..Default::default() })
            .await
            .unwrap();
        bed.world.sleep(2 * SECOND).await;
        assert_holds(client.get("k").await, "brief");
        bed.world.sleep(2 * SECOND).await;
        assert_eq!(client.get("k").await, Ok(None));
        bed.on_every_node(&client, Request::Compact).await;
        assert_eq!(client.get_with("k", read_at(Level::All)).await, Ok(None));
    });
}

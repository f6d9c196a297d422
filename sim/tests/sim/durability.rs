//! Acknowledged writes outlive power cuts, and damage is never a wrong answer.

use std::cell::RefCell;
use std::path::PathBuf;

use futures_lite::future::{or, zip};
use futures_util::future::join_all;
use ringkv_client::{GetOptions, Level};
use ringkv_engine::Options;
use ringkv_env::PlantedBug;
use ringkv_sim::{Client, Node};

use crate::*;

const KEYS: usize = 100;

fn key(number: usize) -> String {
    format!("key-{number}")
}

/// Every tenth is large enough to be kept apart from the tables.
fn value(number: usize) -> String {
    format!("<value {number}>").repeat(if number % 10 == 9 { 100 } else { 1 })
}

async fn fill(client: &Client, level: Level) {
    for number in 0..KEYS {
        client.put_with(&key(number), &value(number), write_at(level)).await.unwrap();
    }
}

async fn read_all(client: &Client, options: GetOptions<'_>) -> Vec<Result<Option<String>, Error>> {
    join_all((0..KEYS).map(async |number| client.get_with(&key(number), options).await)).await
}

async fn assert_all_hold(client: &Client) {
    let reads = read_all(client, GetOptions::default()).await.into_iter();
    reads.enumerate().for_each(|(number, read)| assert_holds(read, &value(number)));
}

/// Gives the number of errors.
async fn assert_none_is_wrong(client: &Client, options: GetOptions<'_>) -> usize {
    let reads = read_all(client, options).await.into_iter().enumerate();
    reads.map(|(number, read)| usize::from(assert_holds_or_fails(read, &value(number)))).sum()
}

/// Each place on the node's drive that holds `text`.
fn find(node: &Node, text: &str) -> Vec<(PathBuf, u64)> {
    let (drive, mut places) = (node.machine().drive(), Vec::new());
    for (path, _) in drive.files() {
        let bytes = drive.export(&path);
        let offsets = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(text.as_bytes()));
        places.extend(offsets.map(|offset| (path.clone(), offset as u64)));
    }
    places
}

#[test]
fn acknowledged_writes_survive_a_power_cut_of_every_node_whose_torn_tails_are_no_damage() {
    scenario(30, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let acknowledged = RefCell::new(Vec::new());
        let write = async |writer: usize| {
            for number in (writer..).step_by(4) {
                client.put(&key(number), &value(number)).await.unwrap();
                acknowledged.borrow_mut().push(number);
            }
        };
        let cut_after = bed.world.random().duration(100 * MILLISECOND..=150 * MILLISECOND);
        or(async { drop(join_all((0..4).map(write)).await) }, bed.world.sleep(cut_after)).await;
        nodes.iter().for_each(Node::power_cut);

        bed.heal().await;
        let (client, acknowledged) = (bed.client(), acknowledged.take());
        assert!(acknowledged.len() > 20);
        for number in acknowledged {
            assert_holds(client.get_with(&key(number), read_at(Level::All)).await, &value(number));
        }
        let status = format!("{:?}", client.call(Request::Status).await.unwrap());
        assert!(!status.contains("damaged"), "{status}");
    });
}

/// Gives a crashed node and one that missed every write as the only two that are up, with the
/// third beside them. The first has a bit flipped at each of `distances` from a value in its log.
async fn rot_in_the_log(bed: &Testbed<'_>, number: usize, distances: &[u64]) -> (Node, Client) {
    let ([a, b, c], client) = three_nodes_with(bed, without_hints).await;
    // With room for all the writes in the log.
    a.config().engine = Options::with_memory(64 << 20);
    a.stop().await;
    a.serve().await.unwrap();
    c.kill();
    fill(&client, Level::Quorum).await;

    a.kill();
    let (path, offset) = &find(&a, &value(number))[0];
    distances.iter().for_each(|distance| a.machine().drive().flip_bit(path, offset + distance, 0));
    b.stop().await;
    assert_eq!(zip(a.serve(), c.serve()).await, (Ok(()), Ok(())));
    (b, client)
}

#[test]
fn damage_in_mid_log_is_not_taken_for_a_torn_tail() {
    scenario(5, async |bed| {
        let (third, client) = rot_in_the_log(bed, 50, &[0, 512]).await;
        assert!(assert_none_is_wrong(&client, GetOptions::default()).await > 0);
        third.serve().await.unwrap();
        assert_all_hold(&client).await;
    });
}

#[test]
fn damage_that_is_forgotten_is_caught() {
    scenario(2, async |bed| {
        bed.world.plant(PlantedBug::ForgetDamage);
        let (_, client) = rot_in_the_log(bed, 50, &[0, 512]).await;
        assert_eq!(client.get(&key(50)).await, Ok(None));
    });
}

#[test]
fn a_flipped_bit_in_the_last_write_before_a_crash_loses_nothing() {
    scenario(5, async |bed| assert_all_hold(&rot_in_the_log(bed, KEYS - 1, &[0]).await.1).await);
}

#[test]
fn what_one_replica_has_lost_to_corruption_is_served_by_the_others_and_healed() {
    let noticed = scenario(60, async |bed| {
        let ([a, b, _], client) = three_nodes(bed).await;
        fill(&client, Level::All).await;
        client.call(Request::Flush(a.id())).await.unwrap();
        a.stop().await;

        let (drive, random) = (a.machine().drive(), bed.world.random());
        let files: Vec<_> = drive.files().into_iter().filter(|file| file.1 > 0).collect();
        let (path, _) = random.pick(&files);
        let used = drive.export(path).iter().rposition(|&byte| byte != 0).unwrap_or(0);
        match random.one_in(4) {
            true => drive.remove_file(path),
            false => drive.flip_bit(path, random.within(0..=used) as u64, 3),
        }
        let started = a.serve().await;
        if let Err(error) = &started {
            assert!(error.contains(path.to_str().unwrap()), "{path:?} is not named in: {error}");
        }

        assert_all_hold(&client).await;
        let own_copy = GetOptions { replica: Some(a.id()), ..Default::default() };
        let errors = assert_none_is_wrong(&client, own_copy).await;
        b.kill();
        assert_none_is_wrong(&client, GetOptions::default()).await;
        b.serve().await.unwrap();
        for number in (0..KEYS).filter(|_| started.is_ok()) {
            assert_converges(bed, &client, ("default", &key(number)), Some(&value(number))).await;
        }
        (1..KEYS).contains(&errors)
    });
    assert_reached(noticed);
}

#[test]
fn a_node_on_a_full_disk_restarts_serves_reads_and_resumes_writes_unaided() {
    scenario(10, async |bed| {
        let (node, client) = (&bed.form(1).await[0], bed.client());
        fill(&client, Level::Quorum).await;
        let drive = node.machine().drive();
        drive.set_capacity(0);
        let mut puts = 0;
        while client.put("more", "value").await.is_ok() {
            puts += 1;
            assert!(puts < 1000);
        }
        assert_all_hold(&client).await;

        node.power_cut();
        node.serve().await.unwrap();
        assert_all_hold(&client).await;
        let refusal = client.put("more", "refused").await.unwrap_err();
        assert!(refusal.to_string().contains("is full"), "{refusal}");
        assert_eq!(refusal.kind(), ErrorKind::Refused);

        drive.set_capacity(1 << 30);
        bed.world.sleep(5 * SECOND).await;
        client.put("more", "again").await.unwrap();
    });
}

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use futures_lite::future::{or, poll_once, zip};
use ringkv_env::Durability::{Synced, Unsynced};
use ringkv_env::{AlignedBuf, BLOCK_BYTES, Core, Disk, Durability, File};
use ringkv_sim_world::{Call, Failure, Machine, SimFile, World};

use crate::{always, outcomes};

const BLOCK: u64 = BLOCK_BYTES as u64;

/// A machine with the durable `/file`, each of whose blocks is filled with one byte.
async fn with_file(world: &World, fills: &[u8]) -> (Machine, SimFile) {
    let machine = world.add_machine();
    machine.drive().import("/file", &blocks(fills));
    let file = machine.core().open(Path::new("/file")).await.unwrap();
    (machine, file)
}

fn blocks(fills: &[u8]) -> AlignedBuf {
    let mut buffer = AlignedBuf::default();
    fills.iter().for_each(|&fill| buffer.extend_from_slice(&[fill; BLOCK_BYTES]));
    buffer
}

async fn write(file: &SimFile, block: u64, fills: &[u8], durability: Durability) -> bool {
    file.write_at(block * BLOCK, blocks(fills), durability).await.1.is_ok()
}

fn fills(machine: &Machine, path: &str) -> Vec<u8> {
    machine.drive().export(path).into_iter().step_by(BLOCK_BYTES).collect()
}

fn after_power_cut(machine: &Machine) -> Vec<u8> {
    machine.power_cut();
    fills(machine, "/file")
}

#[test]
fn any_subset_of_unsynced_blocks_is_lost_even_after_a_kill() {
    let found = outcomes(async |world| {
        let (machine, file) = with_file(world, &[1, 1, 1]).await;
        write(&file, 0, &[2, 2, 2], Unsynced).await;
        machine.kill();
        assert_eq!(fills(&machine, "/file"), [2, 2, 2]);
        after_power_cut(&machine)
    });
    assert_eq!(found.len(), 8);
}

#[test]
fn synced_blocks_are_never_lost() {
    always(async |world| {
        let (machine, file) = with_file(world, &[]).await;
        write(&file, 0, &[1, 1], Unsynced).await;
        file.sync().await.unwrap();
        write(&file, 2, &[2], Unsynced).await;
        write(&file, 2, &[3], Synced).await;
        assert_eq!(after_power_cut(&machine), [1, 1, 3]);
    });
}

#[test]
fn a_synced_write_covers_only_its_own_blocks() {
    let found = outcomes(async |world| {
        let (machine, file) = with_file(world, &[]).await;
        write(&file, 0, &[1], Unsynced).await;
        file.allocate(3 * BLOCK).await.unwrap();
        write(&file, 1, &[2], Synced).await;
        after_power_cut(&machine)
    });
    assert_eq!(found, [vec![0, 2], vec![1, 2], vec![0, 2, 0], vec![1, 2, 0]].into());
}

#[test]
fn a_sync_does_not_cover_a_write_that_finishes_while_it_runs() {
    let found = outcomes(async |world| {
        let (machine, file) = with_file(world, &[1]).await;
        let write_first = or(write(&file, 0, &[2], Unsynced), async { file.sync().await.is_err() });
        let write_was_first = write_first.await;
        world.sleep(Duration::from_secs(1)).await;
        (write_was_first, after_power_cut(&machine)[0])
    });
    assert_eq!(found, [(false, 1), (false, 2), (true, 1), (true, 2)].into());
}

#[test]
fn a_write_in_flight_at_a_power_cut_may_be_torn() {
    let found = outcomes(async |world| {
        let (machine, file) = with_file(world, &[1, 1]).await;
        machine.drive().cut_power_at_call(2);
        let writes = machine.run(async move |_| {
            write(&file, 0, &[2, 2], Synced).await;
            write(&file, 0, &[3, 3], Synced).await;
        });
        assert_eq!(writes.await, None);
        fills(&machine, "/file")
    });
    assert_eq!(found, [vec![2, 2], vec![2, 3], vec![3, 2], vec![3, 3]].into());
}

#[test]
fn a_failed_sync_can_lose_blocks_for_good() {
    let found = outcomes(async |world| {
        let (machine, file) = with_file(world, &[1]).await;
        write(&file, 0, &[2], Unsynced).await;
        machine.drive().fail(Call::Sync, 1, Failure::Lost);
        assert!(file.sync().await.is_err());
        file.sync().await.unwrap();
        (fills(&machine, "/file")[0], after_power_cut(&machine)[0])
    });
    assert_eq!(found, [(1, 1), (2, 1), (2, 2)].into());
}

#[test]
fn a_failed_write_has_landed_as_planned() {
    for (failure, versions) in [(Failure::Lost, 1), (Failure::Landed, 1), (Failure::Short, 4)] {
        let found = outcomes(async |world| {
            let (machine, file) = with_file(world, &[0, 0]).await;
            machine.drive().fail(Call::Write, 2, failure);
            assert!(write(&file, 0, &[1, 1], Synced).await);
            assert!(!write(&file, 0, &[2, 2], Synced).await);
            assert!(write(&file, 2, &[3], Unsynced).await);
            let counts = machine.drive().counts();
            assert_eq!((counts.writes, counts.syncs, counts.failures), (3, 2, 1));
            assert_eq!(counts.bytes_written, 5 * BLOCK);
            fills(&machine, "/file")
        });
        assert_eq!(found.len(), versions);
        assert_eq!(found.contains(&vec![2, 2, 3]), failure != Failure::Lost);
    }
}

#[test]
fn unsynced_names_are_lost_in_any_subset_and_a_rename_is_atomic() {
    for synced in [false, true] {
        let found = outcomes(async |world| {
            let (machine, _) = with_file(world, &[]).await;
            let env = machine.core();
            env.rename(Path::new("/file"), Path::new("/moved")).await.unwrap();
            env.create(Path::new("/new")).await.unwrap().sync().await.unwrap();
            if synced {
                env.sync_dir(Path::new("/")).await.unwrap();
            }
            machine.power_cut();
            machine.core().list(Path::new("/")).await.unwrap().join(" ")
        });
        let found = Vec::from_iter(found);
        let all = ["file", "file new", "moved", "moved new"];
        assert_eq!(found, if synced { &all[3..] } else { &all });
    }
}

#[test]
fn an_unsynced_directory_takes_its_synced_files_with_it() {
    let found = outcomes(async |world| {
        let machine = world.add_machine();
        let env = machine.core();
        env.create_dir(Path::new("/inner")).await.unwrap();
        env.create(Path::new("/inner/file")).await.unwrap();
        env.sync_dir(Path::new("/inner")).await.unwrap();
        let removal = env.remove_dir(Path::new("/inner")).await;
        assert_eq!(removal.unwrap_err().kind(), ErrorKind::DirectoryNotEmpty);
        machine.power_cut();
        machine.drive().files().len()
    });
    assert_eq!(found, [0, 1].into());
}

#[test]
fn an_image_keeps_hard_links_and_is_independent_of_its_source() {
    always(async |world| {
        let (source, file) = with_file(world, &[1]).await;
        source.core().link(Path::new("/file"), Path::new("/link")).await.unwrap();
        let copy = world.add_machine();
        copy.drive().restore(&source.drive().image());
        write(&file, 0, &[2], Synced).await;
        copy.drive().flip_bit("/file", 0, 2);
        copy.drive().remove_file("/file");
        assert_eq!((fills(&source, "/link"), fills(&copy, "/link")), (vec![2], vec![5]));
        assert_eq!(copy.drive().files(), [("/link".into(), BLOCK)]);
    });
}

#[test]
fn a_full_drive_refuses_growth_until_a_removed_file_is_closed() {
    always(async |world| {
        let (machine, file) = with_file(world, &[1, 1]).await;
        let env = machine.core();
        machine.drive().set_capacity(3 * BLOCK);
        env.remove(Path::new("/file")).await.unwrap();
        let other = env.create(Path::new("/other")).await.unwrap();
        assert_eq!(env.space(Path::new("/")).await.unwrap().free_bytes, BLOCK);
        assert_eq!(other.allocate(2 * BLOCK).await.unwrap_err().kind(), ErrorKind::StorageFull);
        assert!(!write(&other, 0, &[2, 2], Synced).await);
        assert_eq!(*file.read_at(BLOCK, 2 * BLOCK_BYTES).await.unwrap(), *blocks(&[1]));
        drop(file);
        assert!(write(&other, 0, &[2, 2, 2], Synced).await);
    });
}

#[test]
fn a_stalled_write_lands_on_healing_even_if_it_was_dropped() {
    always(async |world| {
        let (machine, file) = with_file(world, &[1]).await;
        let env = machine.core();
        machine.drive().stall();
        poll_once(write(&file, 0, &[2], Synced)).await;
        assert!(env.before(env.now() + Duration::from_secs(9), file.size()).await.is_none());
        assert_eq!(fills(&machine, "/file"), [1]);
        machine.drive().heal();
        zip(file.size(), env.sleep(Duration::from_secs(1))).await.0.unwrap();
        assert_eq!(after_power_cut(&machine), [2]);
    });
}

#[test]
#[should_panic(expected = "not aligned")]
fn unaligned_io_is_a_panic() {
    always(async |world| drop(with_file(world, &[1]).await.1.read_at(512, BLOCK_BYTES).await));
}

//! One seed: form a cluster, work it under the nemesis, heal it, and visit every key.

use std::time::Duration;

use futures_lite::future::zip;
use futures_util::future::join_all;
use ringkv_client::Error;
use ringkv_env::PlantedBug;
use ringkv_sim_world::World;

use crate::nemesis::skew_clock;
use crate::workload::Workload;
use crate::{Action, Fault, History, Nemesis, Outcome, Path, Paths, Testbed};

const NODE_COUNTS: [usize; 10] = [1, 2, 3, 3, 3, 3, 4, 4, 5, 5];
const NODE_SKEW_MICROS_MAX: usize = 500_000;
/// Before the nemesis starts, so that every run has data to lose.
const CALM: Duration = Duration::from_millis(100);
const STORM: Duration = Duration::from_secs(3);
/// How soon after the last fault every key must work at ALL.
const RECOVERY_MAX: Duration = Duration::from_secs(15);

/// What a seed gave. It is for [`crate::check`] to judge the history.
#[derive(Debug, PartialEq, Eq)]
pub struct Run {
    pub history: History,
    /// Whether every key could be read and written once all was healed.
    pub recovery: Result<(), Error>,
    pub trace_hash: u64,
    /// In the order of [`Path::ALL`].
    pub path_counts: Vec<u64>,
}

pub fn run(seed: u64, bug: Option<PlantedBug>) -> Run {
    let world = World::new(seed);
    bug.into_iter().for_each(|bug| world.plant(bug));
    let bed = Testbed::new(&world);
    let (history, recovery) = world.block_on(simulate(&bed));
    count_outcomes(&history, &bed.paths);
    for node in bed.nodes() {
        assert_eq!(node.unprovoked_error(), None);
        bed.paths.add(Path::DiskCallFailed, node.machine().drive().counts().failures);
    }
    let path_counts = Path::ALL.iter().map(|&path| bed.paths.count(path)).collect();
    Run { history, recovery, trace_hash: world.trace_hash(), path_counts }
}

async fn simulate(bed: &Testbed<'_>) -> (History, Result<(), Error>) {
    let (world, random) = (bed.world, bed.world.random());
    for node in bed.form(*random.pick(&NODE_COUNTS)).await {
        let skew = random.within(0..=NODE_SKEW_MICROS_MAX) as i64 * random.pick(&[-1, 1]);
        node.machine().set_clock_skew(skew);
    }
    let clients: Vec<_> = (0..random.within(2..=4)).map(|_| bed.client()).collect();
    clients.iter().for_each(|client| skew_clock(random, client.machine()));
    // Two callers share each client, and so its clock and its connections.
    let callers = clients.iter().chain(&clients).enumerate();

    let workload = Workload::new(world);
    let end = world.now() + CALM + STORM;
    let work = join_all(callers.map(|(number, client)| workload.run(number, client, end)));
    let harm = async {
        world.sleep(CALM).await;
        Nemesis::new(bed, &clients, Fault::draw_some(random)).run(end).await;
    };
    zip(work, harm).await;

    let recovery = workload.visit_every_key(&clients[0], world.now() + RECOVERY_MAX).await;
    (workload.into_history(), recovery)
}

fn count_outcomes(history: &History, paths: &Paths) {
    for operation in history.operations() {
        match (operation.action, operation.outcome) {
            (Action::Get, Outcome::Refused) => paths.add(Path::RefusedRead, 1),
            (_, Outcome::Refused) => paths.add(Path::RefusedWrite, 1),
            (_, Outcome::Unknown) => {
                paths.add(Path::UnknownWrite, 1);
                paths.add(
                    Path::UnknownWriteWasRead,
                    history.first_reader(operation).is_some().into(),
                );
            }
            _ => {}
        }
    }
}

//! One seed: form a cluster, work it under the nemesis and an operator, heal it, see it converge, purge what may
//! be purged, and visit every key.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::zip;
use futures_util::future::join_all;
use ringkv_client::core::Request;
use ringkv_client::{TableSpec, Timestamp};
use ringkv_env::PlantedBug;
use ringkv_server::Config;
use ringkv_sim_world::World;

use crate::crdts::{self, Crdts};
use crate::nemesis::skew_clock;
use crate::operator::Operator;
use crate::paths::Counts;
use crate::workload::{TABLE, Workload};
use crate::{
    Action, Client, Fault, History, Nemesis, Outcome, Path, Paths, Testbed, check, sloppy,
};

const NODE_COUNTS: [usize; 10] = [1, 2, 3, 3, 3, 3, 4, 4, 5, 5];
const NODE_SKEW_MICROS_MAX: usize = 500_000;
/// Before the nemesis starts, so that every run has data to lose.
const CALM: Duration = Duration::from_millis(100);
const STORM: Duration = Duration::from_secs(3);
/// Some runs are this many times as slow, so that nodes are found DOWN and graces pass.
const SLOWNESSES: [u32; 4] = [1, 1, 1, 8];
const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
/// How soon after the last fault the replicas must agree, and again every key work at ALL.
const RECOVERY_MAX: Duration = Duration::from_secs(120);

/// A run with fewer operations done shows too little.
const SUCCESSES_MIN: usize = 20;

/// What a seed gave.
#[derive(Debug, PartialEq, Eq)]
pub struct Run {
    pub history: History,
    /// Whether, once all was healed, the replicas came to agree unread and every key worked.
    pub recovery: Result<(), String>,
    pub trace_hash: u64,
    pub(crate) path_counts: Counts,
}

impl Run {
    pub fn verdict(&self) -> Result<(), String> {
        check(&self.history).map_err(|violation| violation.to_string())?;
        self.recovery.clone()?;
        match self.history.successes() {
            successes @ ..SUCCESSES_MIN => Err(format!("only {successes} operations were done")),
            _ => Ok(()),
        }
    }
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
    Run { history, recovery, trace_hash: world.trace_hash(), path_counts: bed.paths.counts() }
}

async fn simulate(bed: &Testbed<'_>) -> (History, Result<(), String>) {
    let (world, random) = (bed.world, bed.world.random());
    let slowness = *random.pick(&SLOWNESSES);
    let hint_window = *random.pick(&[Duration::ZERO, SECOND, DAY, DAY]);
    let repair_interval = *random.pick(&[2 * SECOND * slowness, DAY]);
    let (has_racks, has_moves) = (random.one_in(8), random.one_in(2));
    let adjust = |config: &mut Config| {
        (config.hint_window, config.repair_interval) = (hint_window, repair_interval);
        config.rack = random.pick(&["a", "b", "c"]).parse().ok().filter(|_| has_racks);
        // Light nodes have few places on the ring, which keeps a run short.
        config.weight = random.pick(&["0.1", "0.1", "0.2"]).parse().ok();
        config.engine.is_memory_short = Arc::new(random.one_in(4).into());
    };
    let nodes = bed.form_with(*random.pick(&NODE_COUNTS), adjust);
    for node in nodes.await {
        let skew = random.within(0..=NODE_SKEW_MICROS_MAX) as i64 * random.pick(&[-1, 1]);
        node.machine().set_clock_skew(skew);
    }
    let (admin, grace) = (bed.client(), *random.pick(&[SECOND, SECOND, DAY]));
    let spec = TableSpec { grace, ..TableSpec::new(TABLE) };
    admin.call(Request::CreateTable(&spec)).await.expect("a table can be created");
    let crdts = Crdts::create(world, &admin, grace).await;
    let clients: Vec<_> = (0..random.within(2..=4)).map(|_| bed.client()).collect();
    clients.iter().for_each(|client| skew_clock(random, client.machine()));

    // Two callers share each client, and so its clock and its connections.
    let callers = clients.iter().chain(&clients).enumerate();
    let workload = Workload::new(world, slowness);
    let end = world.now() + (CALM + STORM) * slowness;
    let work = join_all(callers.map(|(number, client)| workload.run(number, client, end)));
    let updates =
        join_all(clients.iter().map(|client| crdts.run(client, 2 * CALM * slowness, end)));
    let operator = Operator::new(bed, &adjust);
    let harm = async {
        let mut nemesis = Nemesis::new(bed, &clients, Fault::draw_some(random));
        nemesis.slowness = slowness;
        world.sleep(CALM * slowness).await;
        zip(nemesis.run(end), operator.run(slowness, if has_moves { end } else { Duration::ZERO }))
            .await;
    };
    let true_time = || Timestamp(admin.machine().wall_micros());
    let (_, sloppy) =
        zip(zip(zip(work, updates), harm), sloppy::write(bed, &clients[0], true_time, end)).await;

    let recovery = async {
        operator.settle(RECOVERY_MAX).await?;
        let admin = bed.client();
        let look = async || {
            let agreement = see_agreement(&admin, &workload, &sloppy).await;
            // What a coordinator took to its grave is left to the routine, which is a day away.
            if agreement.is_err() && repair_interval == DAY {
                bed.on_every_node(&admin, Request::Repair).await;
            }
            agreement
        };
        bed.eventually(RECOVERY_MAX, look).await?;
        bed.paths.add(Path::HintDelivered, admin.total(|it| it.hints_delivered).await);
        bed.paths.add(Path::RowRepaired, admin.total(|it| it.repair.rows_sent).await);
        if grace == SECOND {
            purge(bed, &admin).await;
            bed.eventually(RECOVERY_MAX, look).await?;
        }
        let visitor = if has_moves { &admin } else { &clients[0] };
        let visit = workload.visit_every_key(visitor, world.now() + RECOVERY_MAX);
        visit.await.map_err(|error| error.to_string())?;
        bed.eventually(RECOVERY_MAX / 4, async || crdts.verdict(&admin).await).await
    };
    let recovery = recovery.await;
    (workload.into_history(), recovery)
}

async fn see_agreement(
    client: &Client,
    workload: &Workload<'_>,
    sloppy: &[(Vec<u8>, bool)],
) -> Result<(), String> {
    for (key, sort) in workload.addresses() {
        client.agreed(TABLE, &key, &sort).await?;
    }
    for (table, _) in crdts::TABLES {
        client.agreed(table, crdts::KEY, &[]).await?;
    }
    for (key, is_there) in sloppy {
        if client.agreed(TABLE, key, &[]).await?.is_some() != *is_there {
            return Err(format!("{} is there, or missing, wrongly", key.escape_ascii()));
        }
    }
    Ok(())
}

/// Some nodes purge, and then some lose power, which gives deleted rows their chance to return.
async fn purge(bed: &Testbed<'_>, client: &Client) {
    let random = bed.world.random();
    bed.world.sleep(random.duration(Duration::ZERO..=2 * SECOND)).await;
    bed.on_every_node(client, Request::Repair).await;
    for node in bed.nodes().iter().filter(|_| !random.one_in(3)) {
        _ = client.call(Request::Compact(node.id())).await;
    }
    bed.paths.add(Path::DeletePurged, client.total(|it| it.purged_rows).await);
    bed.nodes().iter().filter(|_| random.one_in(3)).for_each(|node| node.power_cut());
    bed.heal().await;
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

//! Does harm for a while, and undoes it.

use std::time::Duration;

use futures_util::future::join_all;
use ringkv_client::core::Request;
use ringkv_sim_world::{Call, Drive, Failure, Machine, Random};

use crate::{Client, Node, Path, Testbed, spread};

/// Faults that can be under way at once.
const LANES_MAX: usize = 3;
const SPELL_MIN: Duration = Duration::from_millis(5);
const SPELL_MAX: Duration = Duration::from_millis(800);
/// About as long as a start takes that changes the number of shards.
const RECOVERY: Duration = Duration::from_millis(40);
const FAILING_CALLS: [Call; 6] =
    [Call::Write, Call::Write, Call::Sync, Call::Directory, Call::Read, Call::Lookup];
const SECOND_MICROS: i64 = 1_000_000;
/// Some within the default tolerance of five seconds, and some beyond it.
const SKEWS_MICROS: [i64; 6] =
    [0, 3000, 4 * SECOND_MICROS, 6 * SECOND_MICROS, 3600 * SECOND_MICROS, 1 << 50];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    PowerCut,
    PowerCutOfSeveral,
    PowerCutOfAll,
    PowerCutInRecovery,
    Kill,
    CleanStop,
    Freeze,
    Partition,
    OneWayCut,
    Stall,
    Reset,
    Delay,
    BitFlipOnLink,
    SlowDisks,
    StalledDisk,
    FailedDiskCall,
    Flush,
    Compact,
    ClientClockJump,
    NodeClockJump,
    /// Always on the first node, whose peers can make up for it.
    BitRot,
    Repair,
}

pub struct Nemesis<'a> {
    bed: &'a Testbed<'a>,
    clients: &'a [Client],
    faults: Vec<Fault>,
    rotting: Node,
    has_peers: bool,
    /// How many times as long as usual a fault may last.
    pub slowness: u32,
}

impl Fault {
    const ALL: [Self; 22] = [
        Self::PowerCut,
        Self::PowerCutOfSeveral,
        Self::PowerCutOfAll,
        Self::PowerCutInRecovery,
        Self::Kill,
        Self::CleanStop,
        Self::Freeze,
        Self::Partition,
        Self::OneWayCut,
        Self::Stall,
        Self::Reset,
        Self::Delay,
        Self::BitFlipOnLink,
        Self::SlowDisks,
        Self::StalledDisk,
        Self::FailedDiskCall,
        Self::Flush,
        Self::Compact,
        Self::ClientClockJump,
        Self::NodeClockJump,
        Self::BitRot,
        Self::Repair,
    ];

    /// A few kinds make some runs deep, and all kinds make others wide.
    pub fn draw_some(random: &Random) -> Vec<Self> {
        (0..*random.pick(&[2, 4, 8, 40])).map(|_| *random.pick(&Self::ALL)).collect()
    }
}

pub(crate) fn skew_clock(random: &Random, machine: &Machine) {
    let skew = random.pick(&SKEWS_MICROS) * random.pick(&[-1, 1]);
    machine.set_clock_skew(skew);
}

fn rot(random: &Random, drive: &Drive) {
    let mut files = drive.files();
    files.retain(|(path, length)| {
        *length > 0
            && path.extension().is_some_and(|it| {
                ["sst", "val", "hint", "log"].contains(&it.to_str().unwrap_or(""))
            })
    });
    if !files.is_empty() {
        let (path, _) = random.pick(&files);
        let used = drive.export(path).iter().rposition(|&byte| byte != 0).unwrap_or(0);
        drive.flip_bit(path, random.within(0..=used) as u64, 2);
    }
}

impl<'a> Nemesis<'a> {
    pub fn new(bed: &'a Testbed<'a>, clients: &'a [Client], faults: Vec<Fault>) -> Self {
        let nodes = bed.nodes();
        Self {
            bed,
            clients,
            faults,
            rotting: nodes[0].clone(),
            has_peers: nodes.len() > 1,
            slowness: 1,
        }
    }

    /// When it returns, soon after `end`, no fault is left.
    pub async fn run(&self, end: Duration) {
        let lane = async || {
            while self.bed.world.now() < end {
                self.spell().await;
                self.inflict(*self.random().pick(&self.faults)).await;
            }
        };
        join_all((0..self.random().within(1..=LANES_MAX)).map(|_| lane())).await;
        self.bed.end_faults();
    }

    fn random(&self) -> &Random {
        self.bed.world.random()
    }

    async fn spell(&self) {
        self.bed
            .world
            .sleep(spread(
                self.random(),
                SPELL_MIN * self.slowness.pow(2),
                SPELL_MAX * self.slowness,
            ))
            .await;
    }

    async fn inflict(&self, fault: Fault) {
        let (random, network) = (self.random(), self.bed.world.network());
        let nodes = self.bed.nodes();
        let (node, client) = (random.pick(&nodes), random.pick(self.clients));
        let (machine, drive) = (node.machine(), node.machine().drive());
        let all = nodes.iter().map(Node::machine).chain(self.clients.iter().map(Client::machine));
        let (side, rest): (Vec<Machine>, Vec<_>) = all.cloned().partition(|_| random.one_in(2));
        // One machine's links with about half of the others, in one direction.
        let outward = random.one_in(2);
        let links = side.iter().map(|far| if outward { (machine, far) } else { (far, machine) });
        let slow = Duration::ZERO..=spread(random, SPELL_MIN, SPELL_MAX) / 4;

        match fault {
            Fault::PowerCut => self.outage([node], Node::power_cut).await,
            Fault::PowerCutOfSeveral => {
                self.outage(nodes.iter().filter(|_| random.one_in(2)), Node::power_cut).await;
            }
            Fault::PowerCutOfAll => {
                self.bed.paths.add(Path::PowerCutOfAll, 1);
                self.outage(&nodes, Node::power_cut).await;
            }
            Fault::PowerCutInRecovery => {
                self.outage([node], *random.pick(&[Node::kill as fn(&Node), Node::power_cut]))
                    .await;
                self.bed.world.sleep(random.duration(Duration::ZERO..=RECOVERY)).await;
                self.outage([node], Node::power_cut).await;
            }
            Fault::Kill => self.outage([node], Node::kill).await,
            Fault::CleanStop => {
                self.bed.paths.add(Path::CleanStop, node.stop().await.into());
                self.outage([node], |_| ()).await;
            }
            Fault::Freeze => {
                machine.freeze();
                self.spell().await;
                machine.resume();
            }
            Fault::Partition => {
                network.partition(&side, &rest);
                self.spell().await;
                network.heal_all();
            }
            Fault::OneWayCut | Fault::Stall | Fault::Delay => {
                links.clone().for_each(|(from, to)| match fault {
                    Fault::OneWayCut => network.cut(from, to),
                    Fault::Stall => network.stall(from, to),
                    _ => network.set_delay(from, to, slow.clone()),
                });
                self.spell().await;
                links.for_each(|(from, to)| network.heal(from, to));
            }
            Fault::Reset => links.for_each(|(from, to)| network.reset(from, to)),
            Fault::BitFlipOnLink => links.for_each(|(from, to)| network.flip_bit(from, to)),
            Fault::SlowDisks => {
                side.iter().for_each(|machine| machine.drive().set_latency(slow.clone()));
                self.spell().await;
                side.iter().for_each(|machine| machine.drive().heal());
            }
            Fault::StalledDisk | Fault::FailedDiskCall => {
                let call = *random.pick(&FAILING_CALLS);
                let failure = *random.pick(&[Failure::Lost, Failure::Landed, Failure::Short]);
                match fault {
                    Fault::StalledDisk => drive.stall(),
                    _ if random.one_in(4) => drive.fail_always(call, failure),
                    _ => drive.fail(call, random.within(1..=4) as u64, failure),
                }
                self.spell().await;
                drive.heal();
                // A node that met the failure while starting has given up.
                node.restart_if_it_failed();
            }
            Fault::Flush | Fault::Compact => {
                let (request, path) = match fault {
                    Fault::Flush => (Request::Flush(node.last_id()), Path::FlushDone),
                    _ => (Request::Compact(node.last_id()), Path::CompactionDone),
                };
                self.bed
                    .paths
                    .add(path, client.call_within(SPELL_MAX, request).await.is_ok().into());
            }
            Fault::Repair => {
                _ = client.call_within(SPELL_MAX, Request::Repair(node.last_id())).await
            }
            Fault::BitRot if self.has_peers => rot(random, self.rotting.machine().drive()),
            Fault::BitRot => {}
            Fault::ClientClockJump => skew_clock(random, client.machine()),
            Fault::NodeClockJump => {
                skew_clock(random, machine);
                self.spell().await;
                machine.set_clock_skew(0);
            }
        }
    }

    async fn outage(&self, nodes: impl IntoIterator<Item = &Node>, end: impl Fn(&Node)) {
        let nodes: Vec<_> = nodes.into_iter().inspect(|node| end(node)).collect();
        let restart = async |node: &Node| {
            self.spell().await;
            if self.random().one_in(4) {
                let shards = self.bed.draw_shards();
                let changed = std::mem::replace(&mut node.config().shards, shards) != shards;
                self.bed.paths.add(Path::ShardCountChanged, changed.into());
            }
            node.start();
        };
        join_all(nodes.into_iter().map(restart)).await;
    }
}

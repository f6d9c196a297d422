//! All that engine and cluster logic may ask of the outside world.
//!
//! `ringkv-runtime` implements [`Env`] on glommio and io_uring, and `ringkv-sim` in virtual time.
//! An `Env` belongs to one core: nothing here is `Send` unless it says so.

#![allow(async_fn_in_trait, reason = "futures stay on their core, so they need no Send bound")]

mod aligned;
mod budget;
mod disk;
mod net;
pub mod sealed;
mod signal;
mod tasks;

use std::time::Duration;

pub use aligned::{AlignedBuf, BLOCK_BYTES};
pub use budget::{Budget, Permit};
pub use disk::{Disk, Durability, File, Space};
pub use net::{Listener, Net, Socket};
pub use signal::Signal;
pub use tasks::Tasks;

/// Who gets the CPU when both want it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A client or a peer is waiting for it.
    Foreground,
    /// Flush, compaction and the like. Long loops must call [`Core::pace`].
    Background,
}

/// A safety step that the simulator can leave out, to prove that its checkers notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlantedBug {
    /// The commit log acknowledges writes that it never synced.
    SkipLogSync,
    /// The coordinator writes without first checking for a higher timestamp.
    SkipCheck,
    /// A read answers without repairing the replicas that differed.
    SkipReadRepair,
    /// Repair compares live rows alone.
    RepairSkipsDeletes,
    /// A repair that left out a replica raises the purge floor all the same.
    PurgeWithoutEveryReplica,
    /// An update overlooks those before it that are not synced yet.
    IgnorePendingUpdates,
    /// A row is stored before its index entries.
    RowBeforeEntries,
    /// During a move, requests go to the old replicas alone.
    IgnoreNextOwners,
    /// A new replica takes its rows from one old one, and is compared with no other.
    TrustOneSource,
    /// Damage is stepped over with no record of it.
    ForgetDamage,
    /// A write waits for every replica, whatever its level.
    WaitForEveryReplica,
    /// A coordinator hedges every slow read, though all replicas are slow.
    HedgeWithoutBudget,
    /// Calls pile up without limit behind a peer that does not read.
    UnboundedPeerQueue,
    /// A node beyond loopback stays in plain text unless it is told otherwise.
    PlaintextByDefault,
}

/// One core's clocks, tasks and randomness.
pub trait Core: Clone + 'static {
    /// Monotonic time since an origin that all cores of a node share.
    fn now(&self) -> Duration;

    /// A cheaper [`Core::now`], which may lag by the work on a few requests. It is never earlier
    /// than the core's last wait for I/O, or than a time that either has given.
    fn recent(&self) -> Duration {
        self.now()
    }

    /// Microseconds since 1970 by this node's clock, which may be wrong and may jump.
    fn wall_micros(&self) -> u64;

    /// Resolves once [`Core::now`] has reached `deadline`. Dropping it cancels the timer.
    fn sleep_until(&self, deadline: Duration) -> impl Future<Output = ()> + 'static;

    /// Runs `task` on this core until it finishes. Tasks cannot be cancelled.
    fn spawn(&self, class: Class, task: impl Future<Output = ()> + 'static);

    /// Lets other tasks and I/O run if the caller has used up its time slice. It costs one clock
    /// read when it does not yield.
    async fn pace(&self);

    /// Lets other tasks and I/O run now.
    async fn give_way(&self);

    /// Waits until the other runnable foreground tasks have had their turn, so that what they
    /// produce can go into one batch.
    async fn end_of_turn(&self);

    /// Unpredictable in production, and drawn from the seed in the simulator.
    fn random(&self) -> u64;

    /// Awaits a future that another core will wake, such as either end of a channel.
    async fn cross_core<F: Future>(&self, future: F) -> F::Output;

    /// Always false outside the simulator.
    fn has_bug(&self, _bug: PlantedBug) -> bool {
        false
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + 'static {
        self.sleep_until(self.now() + duration)
    }

    /// Gives `None` and drops `future` if it is not done by `deadline`.
    async fn before<F: Future>(&self, deadline: Duration, future: F) -> Option<F::Output> {
        let expiry = async {
            self.sleep_until(deadline).await;
            None
        };
        futures_lite::future::or(async { Some(future.await) }, expiry).await
    }
}

/// A core with a disk and a network.
pub trait Env: Core + Disk + Net {}

impl<E: Core + Disk + Net> Env for E {}

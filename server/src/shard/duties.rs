//! What a shard does at the control core's bidding.

use std::rc::Rc;
use std::sync::Arc;

use ringkv_env::Env;
use ringkv_wire::KeyRef;
use ringkv_wire::status::NodeReport;

use super::Shard;
use crate::floors::Floors;
use crate::mail::{Duty, EngineResult, Needs, Outlook};
use crate::view::View;

impl<E: Env> Shard<E> {
    pub(super) async fn perform(self: Rc<Self>, duty: Duty) {
        let engine = &self.engine;
        match duty {
            Duty::Flush(reply) => reply.send(engine.flush().await),
            Duty::Compact(reply) => reply.send(engine.compact().await),
            Duty::RaiseFloors(floors, reply) => reply.send(self.raise_floors(floors).await),
            Duty::Repair(scope, request, reply) => {
                self.meter.is_repairing.set(true);
                reply.send(self.repair(&scope, request).await);
            }
            Duty::Stream(intake, reply) => reply.send(self.take_in(intake).await),
            Duty::Release(tokens, reply) => {
                // Several nodes release at once what one has taken in.
                let rate = self.routes().view.cluster.throttle.map(|limit| limit / 2);
                reply.send(engine.release(&tokens, rate).await);
            }
            Duty::IsolateDamage(reply) => reply.send(engine.isolate_damage().await),
            Duty::SweepIndexes(tokens, reply) => reply.send(self.sweep_indexes(&tokens).await),
            Duty::MarkHealed(losses, rest, reply) => {
                self.owner.retire_actors();
                reply.send(match rest {
                    Some(rest) => engine.mark_healed(&losses, &rest.tokens, &rest.tables).await,
                    None => engine.forget_losses().await,
                });
            }
        }
    }

    pub(super) fn install(&self, view: Arc<View>) {
        let routes = self.routes().advance(view.clone());
        let (me, releasing) = (routes.node(), view.releasing.clone());
        if self.routes.replace(Rc::new(routes)).view.cluster.placement_epoch
            != view.cluster.placement_epoch
        {
            self.owner.retire_actors();
        }
        let is_released = move |key: KeyRef<'_>| {
            let kept = releasing.as_ref().and_then(|kept| Some((kept, kept.holders(key)?)));
            kept.is_some_and(|(kept, (owners, gainers))| {
                owners.iter().chain(&gainers).all(|&it| kept.member(it).id != me)
            })
        };
        self.engine.retire(move |table| view.is_dropped(table), is_released);
    }

    async fn raise_floors(&self, floors: Floors) -> EngineResult {
        self.floors.set(floors);
        self.engine.settle().await?;
        if floors == self.floors.get() {
            self.start_purging();
        }
        Ok(())
    }

    /// No write that was accepted under earlier floors may be unsettled.
    pub(super) fn start_purging(&self) {
        let (floors, view) = (self.floors.get(), self.routes().view.clone());
        self.engine.purge_below(move |key| floors.purge_floor(&view.cluster, key.table()));
    }

    pub(super) fn pulse(&self, outlook: &Outlook) -> Needs {
        self.age_meter();
        self.routes().set_healths(&outlook.healths);
        self.clocks.borrow_mut().clone_from(&outlook.clocks);
        // A coordinator here may have stopped waiting for such a write, and kept no hint.
        if self.failed_commits.replace(self.engine.failed_commits()) != self.failed_commits.get() {
            self.hints.miss(self.routes().node());
        }
        Needs { is_damaged: self.engine.is_damaged(), ..self.hints.needs() }
    }

    pub(super) fn report(&self) -> NodeReport {
        let stats = self.engine.stats();
        NodeReport {
            epoch: self.epoch(),
            shards: 1,
            disk_bytes: stats.disk_bytes,
            memtable_bytes: stats.memtable_bytes,
            sstables: stats.sstables,
            log_syncs: stats.log_syncs,
            disk_reads: stats.disk_reads,
            disk_written_bytes: stats.disk_written_bytes,
            purged_rows: stats.purged_rows,
            hint_bytes: self.hints.bytes(),
            hints_delivered: self.hints.delivered.get(),
            warnings: stats.warnings,
            ..NodeReport::default()
        }
    }
}

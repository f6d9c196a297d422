//! What a shard does at the control core's bidding.

use std::rc::Rc;
use std::sync::Arc;

use ringkv_env::Env;
use ringkv_wire::Timestamp;
use ringkv_wire::message::NodeReport;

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
            Duty::Repair(scope, request, reply) => reply.send(self.repair(scope, request).await),
            Duty::IsolateDamage(reply) => reply.send(engine.isolate_damage().await),
            Duty::SweepIndexes(tokens, reply) => reply.send(self.sweep_indexes(&tokens).await),
            Duty::MarkHealed(losses, rest, reply) => {
                self.owner.retire_actors();
                reply.send(engine.mark_healed(&losses, &rest.tokens, &rest.tables).await);
            }
        }
    }

    pub(super) fn install(&self, view: Arc<View>) {
        let routes = self.routes().advance(view.clone());
        self.routes.replace(Rc::new(routes));
        self.set_floors(self.floors());
        self.engine.retire_tables(move |table| view.is_dropped(table));
    }

    fn floors(&self) -> Arc<Floors> {
        self.floors.borrow().clone()
    }

    /// Safe points hold only for the placement in which they were reached.
    fn set_floors(&self, mut floors: Arc<Floors>) {
        let view = self.routes().view.clone();
        if floors.view.cluster.placement_epoch != view.cluster.placement_epoch {
            floors = Arc::new(Floors { closed: floors.closed, view, safe_points: [].into() });
            self.owner.retire_actors();
            self.engine.purge_below(|_| Timestamp::default());
        }
        self.floors.replace(floors);
    }

    async fn raise_floors(&self, floors: Arc<Floors>) -> EngineResult {
        self.set_floors(floors.clone());
        self.engine.settle().await?;
        if Arc::ptr_eq(&floors, &self.floors()) {
            self.start_purging();
        }
        Ok(())
    }

    /// No write that was accepted under earlier floors may be unsettled.
    pub(super) fn start_purging(&self) {
        let floors = self.floors();
        self.engine.purge_below(move |key| floors.purge_floor(key));
    }

    pub(super) fn pulse(&self, outlook: &Outlook) -> Needs {
        self.routes().set_healths(&outlook.healths);
        self.clocks.borrow_mut().clone_from(&outlook.clocks);
        // A coordinator here may have stopped waiting for such a write, and kept no hint.
        if self.failed_commits.replace(self.engine.failed_commits()) != self.failed_commits.get() {
            let routes = self.routes();
            routes.me.into_iter().for_each(|me| self.hints.miss(routes.view.member(me).id));
        }
        Needs { is_damaged: self.engine.is_damaged(), ..self.hints.needs() }
    }

    pub(super) fn report(&self) -> NodeReport {
        let stats = self.engine.stats();
        NodeReport {
            epoch: self.epoch(),
            shards: 1,
            holds_data: !self.engine.is_empty() || self.hints.are_held(),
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

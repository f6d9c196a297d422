//! The control core's way to the node's shards.

use std::rc::Rc;
use std::sync::Arc;

use async_channel::Sender;
use futures_util::future::join_all;
use ringkv_env::{Env, Socket};
use ringkv_wire::status::NodeReport;
use ringkv_wire::vitals::ShardVitals;

use crate::NodeError;
use crate::mail::{self, Duty, EngineResult, Needs, Opening, Outlook, ReplyTo, Service, ToShard};
use crate::transport::Channel;
use crate::view::View;

pub(super) struct Shards<E: Env> {
    env: E,
    mailboxes: Rc<[Sender<ToShard<E::Detached>>]>,
}

impl<E: Env> Clone for Shards<E> {
    fn clone(&self) -> Self {
        Self { env: self.env.clone(), mailboxes: self.mailboxes.clone() }
    }
}

impl<E: Env> Shards<E> {
    pub(super) fn new(env: E, mailboxes: Vec<Sender<ToShard<E::Detached>>>) -> Self {
        Self { env, mailboxes: mailboxes.into() }
    }

    pub(super) fn count(&self) -> u16 {
        self.mailboxes.len() as u16
    }

    async fn ask_each<T>(
        &self,
        message: impl Fn(ReplyTo<T>) -> ToShard<E::Detached>,
    ) -> Vec<Option<T>> {
        join_all(self.mailboxes.iter().map(|shard| mail::ask(&self.env, shard, &message))).await
    }

    /// Has every shard do a duty.
    pub(super) async fn work<T>(
        &self,
        duty: impl Fn(ReplyTo<EngineResult<T>>) -> Duty,
    ) -> Result<Vec<T>, NodeError> {
        first_error(self.ask_each(|reply| ToShard::Duty(duty(reply))).await)
    }

    pub(super) async fn ask<T>(
        &self,
        shard: u16,
        duty: impl FnOnce(ReplyTo<T>) -> Duty,
    ) -> Result<T, NodeError> {
        let mailbox = &self.mailboxes[usize::from(shard)];
        let answer = mail::ask(&self.env, mailbox, |reply| ToShard::Duty(duty(reply))).await;
        answer.ok_or(NodeError::CoreGone)
    }

    /// Says whether the last run ended in a crash.
    pub(super) async fn open(
        &self,
        openings: impl Iterator<Item = Opening>,
    ) -> Result<bool, NodeError> {
        let asked = self.mailboxes.iter().zip(openings).map(|(shard, opening)| {
            mail::ask(&self.env, shard, |reply| ToShard::Open(Box::new(opening), reply))
        });
        Ok(first_error(join_all(asked).await)?.contains(&true))
    }

    pub(super) async fn pulse(&self, outlook: Outlook) -> Result<Needs, NodeError> {
        let (outlook, mut all) = (Arc::new(outlook), Needs::default());
        for needs in self.ask_each(|reply| ToShard::Pulse(outlook.clone(), reply)).await {
            let Needs { owed, missed, holds_sloppy_hints, is_damaged } =
                needs.ok_or(NodeError::CoreGone)?;
            all.owed.extend(owed);
            all.missed.extend(missed);
            all.holds_sloppy_hints |= holds_sloppy_hints;
            all.is_damaged |= is_damaged;
        }
        Ok(all)
    }

    /// Shards that never opened have nothing to close.
    pub(super) async fn close(&self) -> Result<(), NodeError> {
        Ok(self.ask_each(ToShard::Close).await.into_iter().flatten().collect::<EngineResult>()?)
    }

    pub(super) async fn install(&self, view: &Arc<View>) {
        self.ask_each(|reply| ToShard::Install(view.clone(), reply)).await;
    }

    pub(super) async fn vitals(&self) -> Option<Vec<ShardVitals>> {
        self.ask_each(ToShard::Vitals).await.into_iter().collect()
    }

    /// Its epoch is the oldest that any shard was in when it reported.
    pub(super) async fn report(&self) -> Option<NodeReport> {
        let reports: Option<Vec<_>> = self.ask_each(ToShard::Report).await.into_iter().collect();
        reports?.into_iter().reduce(|sum, shard| NodeReport {
            epoch: sum.epoch.min(shard.epoch),
            shards: sum.shards + shard.shards,
            disk_bytes: sum.disk_bytes + shard.disk_bytes,
            memtable_bytes: sum.memtable_bytes + shard.memtable_bytes,
            sstables: sum.sstables + shard.sstables,
            log_syncs: sum.log_syncs + shard.log_syncs,
            disk_reads: sum.disk_reads + shard.disk_reads,
            disk_written_bytes: sum.disk_written_bytes + shard.disk_written_bytes,
            purged_rows: sum.purged_rows + shard.purged_rows,
            hint_bytes: sum.hint_bytes + shard.hint_bytes,
            hints_delivered: sum.hints_delivered + shard.hints_delivered,
            warnings: [sum.warnings, shard.warnings].concat(),
            ..NodeReport::default()
        })
    }

    /// A shard number past the count wraps around.
    pub(super) async fn hand_over(&self, shard: u16, service: Service, socket: Channel<E>) {
        let mailbox = &self.mailboxes[usize::from(shard % self.count())];
        if let Ok(detached) = socket.detach().await {
            // If the shard is gone the connection closes, as it should.
            let _ = self.env.cross_core(mailbox.send(ToShard::Serve(service, detached))).await;
        }
    }
}

fn first_error<T>(results: Vec<Option<EngineResult<T>>>) -> Result<Vec<T>, NodeError> {
    results.into_iter().map(|result| Ok(result.ok_or(NodeError::CoreGone)??)).collect()
}

//! Makes up for what this node's disk has lost.
//!
//! A write is on W of N replicas, so any N-W+1 others include one that has it even when this one's
//! copy counted toward W.

use std::sync::Arc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::status::RepairTally;
use ringkv_wire::{Level, Tokens};

use crate::control::Control;
use crate::control::moves::require_sources;
use crate::error::changed;
use crate::mail::{Duty, Unhealed};
use crate::units::Unit;
use crate::view::{MemberIndex, View};

/// A write that this node acknowledged and then lost may still be on its way to the others.
const WRITES_IN_FLIGHT: Duration = Duration::from_secs(5);

/// Its copy may have counted toward a quorum of all replicas, or of those in its datacenter.
fn has_sources(
    view: &View,
    unit: &Unit,
    me: MemberIndex,
    is_source: impl Fn(MemberIndex) -> bool,
) -> bool {
    if unit.is_gained_by(me) {
        return require_sources(view, unit, is_source).is_ok();
    }
    let nearby = &view.by_datacenter(&unit.replicas)[view.cluster.datacenter_of(me)];
    [&unit.replicas, nearby].into_iter().filter(|group| group.len() > 1).all(|group| {
        group.iter().filter(|&&member| is_source(member)).count()
            > group.len() - Level::Quorum.needed(group.len())
    })
}

impl<E: Env> Control<E> {
    pub(super) async fn heal(&self) -> RepairTally {
        let _healing = self.repairs.healing.take(1).await;
        let mut tally = RepairTally::default();
        if let Err(failure) = self.try_to_heal(&mut tally, false).await {
            tracing::warn!("cannot heal damage yet: {failure}");
        }
        self.count(tally);
        tally
    }

    /// Takes what the replicas that are up still have of the lost rows, and gives up on the rest.
    pub(in crate::control) async fn accept_loss(&self) -> Result<(), Failure> {
        let _healing = self.repairs.healing.take(1).await;
        self.try_to_heal(&mut RepairTally::default(), true).await
    }

    async fn try_to_heal(
        &self,
        tally: &mut RepairTally,
        accepts_loss: bool,
    ) -> Result<(), Failure> {
        self.pulse().await?;
        // With no help at hand the damaged files are left as they are, for an operator to mend.
        let is_helper = |node| node != self.identity.node && self.is_up(node);
        let has_help = self.view().cluster.full_members().any(|member| is_helper(member.id));
        if !(accepts_loss || self.needs.borrow().is_damaged && has_help) {
            return Ok(());
        }
        let losses = self.shards.work(Duty::IsolateDamage).await?;
        let lost: Vec<_> = losses.iter().flat_map(|losses| losses.tokens.iter().copied()).collect();
        if !lost.is_empty() {
            self.env.sleep(WRITES_IN_FLIGHT).await;
        }

        let view = self.view();
        let me = view
            .place_of(self.identity.node)
            .filter(|_| view.releasing.is_none())
            .ok_or_else(changed)?;
        let mut rest = Unhealed::default();
        for unit in view
            .units()
            .iter()
            .filter(|unit| unit.replicas.contains(&me) || unit.next.contains(&me))
        {
            let tokens: Vec<Tokens> = unit.tokens.iter().flat_map(|it| it.within(&lost)).collect();
            if tokens.is_empty() {
                continue;
            } else if unit.replicas[..] == [me] {
                let tables = unit.tables.iter().flat_map(|table| [*table, table.index()]);
                rest.tables
                    .extend(tables.flat_map(|table| tokens.iter().map(move |&it| (table, it))));
                continue;
            }
            let compared = self.compare_unit(&view, unit, &tokens).await;
            *tally += compared.tally;
            let is_healed = |range: &Tokens| {
                let is_source = |member| member != me && compared.is_sound(member, &[*range]);
                compared.replicas.contains_key(&me) && has_sources(&view, unit, me, is_source)
            };
            let doubtful = Tokens::ALL.within(&Vec::from_iter(
                compared.replicas.iter().filter(|it| *it.0 != me).flat_map(|it| it.1.clone()),
            ));
            let parts = tokens
                .iter()
                .flat_map(|it| it.within(&doubtful))
                .chain(Tokens::difference(&tokens, &doubtful));
            rest.tokens.extend(parts.filter(|part| !is_healed(part)));
        }
        if self.view().cluster.placement_epoch != view.cluster.placement_epoch {
            return Err(changed());
        }
        let rest = (!accepts_loss).then(|| Arc::new(rest));
        for (shard, losses) in (0..).zip(losses) {
            let marked =
                self.shards.ask(shard, |reply| Duty::MarkHealed(losses, rest.clone(), reply));
            marked.await?.map_err(crate::NodeError::from)?;
        }
        if !lost.is_empty() && rest.is_some_and(|rest| rest.tokens.is_empty()) {
            tracing::info!("damaged rows have been healed from other replicas");
        }
        Ok(self.pulse().await.map(drop)?)
    }
}

//! Makes up for what this node's disk has lost.
//!
//! A write is on W of N replicas, so any N-W+1 others include one that has it even when this one's
//! copy counted toward W.

use std::sync::Arc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Failure, RepairTally};
use ringkv_wire::{Level, Tokens};

use crate::control::Control;
use crate::mail::{Duty, Unhealed};

/// A write that this node acknowledged and then lost may still be on its way to the others.
const WRITES_IN_FLIGHT: Duration = Duration::from_secs(5);

impl<E: Env> Control<E> {
    pub(super) async fn heal(&self) -> RepairTally {
        let _healing = self.repairs.healing.take(1).await;
        let mut tally = RepairTally::default();
        if let Err(failure) = self.try_to_heal(&mut tally).await {
            tracing::warn!("cannot heal damage yet: {failure}");
        }
        self.count(tally);
        tally
    }

    async fn try_to_heal(&self, tally: &mut RepairTally) -> Result<(), Failure> {
        self.pulse().await?;
        // With no help at hand the damaged files are left as they are, for an operator to mend.
        let is_helper = |node| node != self.identity.node && self.is_up(node);
        let has_help = self.view().cluster.full_members().any(|member| is_helper(member.id));
        if !self.needs.borrow().is_damaged || !has_help {
            return Ok(());
        }
        let losses = self.shards.work(Duty::IsolateDamage).await?;
        let lost: Vec<_> = losses.iter().flat_map(|losses| losses.tokens.iter().copied()).collect();
        if !lost.is_empty() {
            self.env.sleep(WRITES_IN_FLIGHT).await;
        }

        let view = self.view();
        let lone = view.cluster.tables.iter().filter(|table| view.copies(table) == 1);
        let mut rest = Unhealed {
            tokens: Vec::new(),
            tables: lone.flat_map(|table| [table.id, table.id.index()]).collect(),
        };
        let me = view.place_of(self.identity.node);
        for unit in Vec::from_iter(self.own_units(&view).map(|it| it.0)) {
            let tokens: Vec<Tokens> = unit.tokens.iter().flat_map(|it| it.within(&lost)).collect();
            let copies = unit.replicas.len();
            if tokens.is_empty() || copies == 1 {
                continue;
            }
            let mut compared = self.compare_unit(&view, unit, &tokens).await;
            *tally += compared.tally;
            let took_part = me.and_then(|me| compared.replicas.remove(&me)).is_some();
            let doubtful = |theirs: Vec<Tokens>| {
                Vec::from_iter(tokens.iter().flat_map(|it| it.within(&theirs)))
            };
            let mut others: Vec<_> = compared.replicas.into_values().map(doubtful).collect();
            others.sort_by_key(Vec::len);
            match others.get(..copies - Level::Quorum.needed(copies) + 1).filter(|_| took_part) {
                Some(sources) => rest.tokens.extend(sources.concat()),
                None => rest.tokens.extend(tokens),
            }
        }

        let rest = Arc::new(rest);
        for (shard, losses) in (0..).zip(losses) {
            let marked =
                self.shards.ask(shard, |reply| Duty::MarkHealed(losses, rest.clone(), reply));
            marked.await?.map_err(crate::NodeError::from)?;
        }
        if !lost.is_empty() && rest.tokens.is_empty() {
            tracing::info!("damaged rows have been healed from other replicas");
        }
        Ok(self.pulse().await.map(drop)?)
    }
}

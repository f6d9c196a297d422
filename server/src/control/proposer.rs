//! Getting a change into the next epoch: the proposer of single-decree Paxos, with no leader.
//!
//! 1. Ask the full members to promise a ballot. If any has accepted a proposal, carry the one with
//!    the highest ballot through instead, and try again in the epoch after.
//! 2. Ask them to accept. Once a majority has, the epoch is decided.
//! 3. Tell them, so that the change is in force wherever it can be when the caller hears of it.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::limits::TABLES_MAX;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{Ballot, ControlReply, ControlRequest, Proposal};
use ringkv_wire::{Cluster, Level, Member};

use super::Control;
use super::change::Change;
use crate::NodeError;
use crate::error::{unavailable, unknown};

/// Rival proposers wait a random time below this, so that one of them gets through.
const BACKOFF_MICROS_MAX: u64 = 50_000;
const DECREE_JUMP: u64 = 100_000;
/// For a change that no client is waiting for.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a phase did not get its majority.
enum Setback {
    Outbid(Ballot),
    /// The epoch was decided already, and this is it or a later one.
    Behind(Box<Cluster>),
    NoMajority(String),
}

impl<E: Env> Control<E> {
    /// The failure is `Unknown` if a voter may have accepted the change.
    pub(super) async fn propose(
        self: &Rc<Self>,
        change: &Change,
        deadline: Duration,
    ) -> Result<(), Failure> {
        let turn = self.env.before(deadline, self.proposing.take(1)).await;
        let _turn = turn.ok_or_else(|| unavailable("other changes took up the time; try again"))?;
        // The proposal that some voter may hold, while its epoch's fate is not known.
        let mut offered: Option<Cluster> = None;
        let mut round = 0;

        let failure = loop {
            let current = self.cluster();
            if offered.is_some() && change.holds_in(&current) {
                return Ok(());
            }
            if offered.as_ref().is_some_and(|offered| offered.epoch == current.epoch) {
                offered = None;
            }
            let wanted = match change.apply(&current) {
                Ok(wanted) if self.env.now() < deadline => wanted,
                Ok(_) => break unavailable("other changes took up the time; try again"),
                Err(failure) => break failure,
            };

            round = round.max(self.state.get().vote.promised.round).saturating_add(1);
            let ballot = Ballot { round, proposer: self.identity.node };
            let decided = match self.decide(&current, ballot, wanted, &mut offered).await {
                Ok(decided) => decided,
                Err(Setback::Behind(decided)) => *decided,
                Err(Setback::NoMajority(cause)) => break unavailable(cause),
                Err(Setback::Outbid(rival)) => {
                    round = round.max(rival.round);
                    self.env
                        .sleep(Duration::from_micros(self.env.random() % BACKOFF_MICROS_MAX))
                        .await;
                    continue;
                }
            };
            if let Err(error) = self.announce(&current, decided).await {
                break unavailable(error.to_string());
            }
        };
        Err(match offered {
            Some(_) => unknown(format!("the change may yet take effect: {failure}")),
            None => failure,
        })
    }

    /// For when a majority is gone for good. The epoch jumps past any that the lost members can have
    /// decided, and so do the ids of tables.
    pub(super) async fn decree(self: &Rc<Self>, change: &Change) -> Result<(), Failure> {
        let _turn = self.proposing.take(1).await;
        let current = self.cluster();
        let mut next = change.apply(&current)?;
        next.epoch.0 += DECREE_JUMP + self.env.random() % DECREE_JUMP;
        next.placement_epoch = next.epoch;
        next.next_table_id.0 += TABLES_MAX as u32;
        Ok(self.announce(&current, next).await?)
    }

    /// Only members that vote and are up are waited for.
    async fn announce(
        self: &Rc<Self>,
        current: &Cluster,
        decided: Cluster,
    ) -> Result<(), NodeError> {
        let is_awaited = |member: &&Member| {
            self.is_up(member.id) && current.full_members().any(|it| it.id == member.id)
        };
        let lesson = ControlRequest::Learn(decided.clone());
        self.ask_all(current.members.iter().filter(|member| !is_awaited(member)), &lesson);
        let told = self.ask_all(current.members.iter().filter(is_awaited), &lesson);
        while told.recv().await.is_ok() {}
        self.learn(decided).await
    }

    /// Both phases for the epoch after `current`. What is decided may be another's proposal.
    async fn decide(
        self: &Rc<Self>,
        current: &Cluster,
        ballot: Ballot,
        wanted: Cluster,
        offered: &mut Option<Cluster>,
    ) -> Result<Cluster, Setback> {
        let prepare = ControlRequest::Prepare { current: current.clone(), ballot };
        let earlier = self.majority(current, &prepare).await?.into_iter().flatten();
        let next = match earlier.max_by_key(|proposal| proposal.ballot) {
            Some(earlier) => earlier.next,
            None => wanted.clone(),
        };
        if next == wanted {
            offered.get_or_insert(wanted);
        }
        self.majority(current, &ControlRequest::Accept(Proposal { ballot, next: next.clone() }))
            .await?;
        Ok(next)
    }

    /// Waits for a majority to agree, and gives what each of them had accepted before.
    async fn majority(
        self: &Rc<Self>,
        current: &Cluster,
        request: &ControlRequest,
    ) -> Result<Vec<Option<Proposal>>, Setback> {
        let voters = current.full_members().count();
        let needed = Level::Quorum.needed(voters);
        let replies = self.ask_all(current.full_members(), request);
        let (mut agreed, mut cause) = (Vec::new(), String::new());
        while let Ok((_, reply)) = replies.recv().await {
            match reply {
                ControlReply::Promised(accepted) => agreed.push(accepted),
                ControlReply::Accepted => agreed.push(None),
                ControlReply::Outbid(rival) => return Err(Setback::Outbid(rival)),
                ControlReply::Decided(cluster) => return Err(Setback::Behind(cluster.into())),
                ControlReply::Failed(failure) => cause = format!(": {failure}"),
                _ => {}
            }
            if agreed.len() == needed {
                return Ok(agreed);
            }
        }
        let got = agreed.len();
        Err(Setback::NoMajority(format!(
            "a change needs {needed} of the {voters} members and {got} answered{cause}; if the others are gone for good, see `ringkv node remove --force`"
        )))
    }
}

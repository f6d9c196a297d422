//! What a node's answer means for an operation. For a write:
//!
//! 1. It is first sent as `Fresh`, under the library's clock.
//! 2. `Stale` raises the stamp above the highest one found, once. `ClockSkew` corrects the clock
//!    and stamps again. Both wait for every attempt to end, and need all to have sent nothing.
//! 3. Once an attempt may have been sent, the stamp is final and `Fresh` goes out as `Repeated`.
//!    `Done` from any attempt settles it; `Stale` can then only mean unknown, because the row may
//!    have been visible before the version that now covers it.

use ringkv_wire::message::{Admin, Answer, FailureKind, Stamping};
use ringkv_wire::{RowRef, Timestamp, decode_rows};

use super::operation::declined_bit;
use super::operation::{AttemptId, Objection, Refresh, Work};
use super::{Core, Now, Output};
use crate::{Error, ErrorKind, Page, Receipt};

impl<T> Core<T> {
    /// An error means that the node broke the protocol. The attempt is then lost with its link.
    pub(super) fn take_answer(
        &mut self,
        now: Now,
        link: usize,
        id: u64,
        answer: Answer,
        body: &[u8],
        found: &mut impl FnMut(&mut Self, T, RowRef<'_>),
    ) -> Result<(), String> {
        let (id, node) = (AttemptId(id), self.links[link].node);
        let key = id.key();
        let Some(operation) = self.operations.get_mut(key) else { return Ok(()) };
        let Some(at) = operation.attempts.iter().position(|a| a.id == id && a.link == link) else {
            return Ok(());
        };
        let refreshing = operation.refresh == Refresh::Wanted;
        if !matches!(operation.work, Work::Admin(_)) && !matches!(answer, Answer::Failed(_)) {
            let latency = now.monotonic.saturating_sub(operation.attempts[at].started_at);
            self.nodes[node].record_latency(latency);
            self.hedge_budget.refill(at > 0);
        }

        let (operation, link) = (&mut self.operations[key], &mut self.links[link]);
        match &answer {
            Answer::Failed(failure) if failure.kind == FailureKind::Overloaded => {
                let stream_end = operation.attempts[at].stream_end.unwrap_or_default();
                link.window.narrow(link.unanswered, stream_end, link.stream_sent);
            }
            _ => link.window.widen(link.load()),
        }
        match (answer, &operation.work) {
            (Answer::Failed(failure), _) => {
                let took = now.monotonic.saturating_sub(operation.attempts.remove(at).started_at);
                operation.cause = Some(failure.message.into());
                self.take_failure(key, node, failure.kind);
                // The node used up the time. One more attempt would be cut off by the deadline,
                // which would turn a sure refusal into an unknown outcome.
                let operation = &self.operations[key];
                if operation.deadline < now.monotonic + took / 8
                    && operation.attempts.is_empty()
                    && operation.objection.is_none()
                {
                    self.fail(key, ErrorKind::Refused, "the request timed out");
                    return Ok(());
                }
            }
            (Answer::Cluster(cluster), _) if refreshing => {
                cluster.validate()?;
                operation.attempts.clear();
                let newest = self.cluster().map(|ours| ours.epoch).max(Some(cluster.epoch));
                if newest < Some(self.epoch_heard) {
                    self.operations[key].cause = Some("the nodes that answer are behind".into());
                    self.take_failure(key, node, FailureKind::Unavailable);
                } else {
                    self.operations[key].refresh = Refresh::Done;
                    self.operations[key].cause = None;
                }
                self.adopt(now, *cluster);
            }
            _ if refreshing => return Err(MISMATCH.into()),
            (Answer::Found, Work::Get { key: asked, .. }) => {
                let row = RowRef::parse(body).map_err(|error| error.to_string())?;
                if row.key().bytes() != &asked[..] {
                    return Err(MISMATCH.into());
                }
                let tag = self.remove(key);
                found(self, tag, row);
                return Ok(());
            }
            (Answer::Page { cursor }, Work::Query { .. }) => {
                let rows = decode_rows(&bytes::Bytes::copy_from_slice(body))
                    .map_err(|error| error.to_string())?;
                let page = Page {
                    entries: rows.into_iter().map(Into::into).collect(),
                    cursor: cursor.map(|it| *it),
                };
                self.finish(key, Ok(Output::Page(page)));
                return Ok(());
            }
            (Answer::Stale { highest }, Work::Write(_)) => {
                operation.attempts.remove(at);
                operation.cause = Some("a newer version of the row was found".into());
                operation.objection = Some(Objection::Stale { highest });
            }
            (Answer::ClockSkew { node_time }, Work::Write(_)) => {
                operation.attempts.remove(at);
                self.take_clock_skew(now, key, node, node_time);
            }
            (answer, _) => return self.take_final_answer(key, answer),
        }
        self.advance(now, key);
        Ok(())
    }

    fn take_final_answer(&mut self, key: usize, answer: Answer) -> Result<(), String> {
        let result = match (answer, &self.operations[key].work) {
            (Answer::Absent, Work::Get { .. }) => Ok(Output::Absent),
            (answer @ (Answer::Done | Answer::Sloppy), Work::Write(write)) => {
                let timestamp = write.row.view().timestamp();
                if !matches!(write.stamping, Stamping::Caller | Stamping::Restored) {
                    self.clock.accept(timestamp);
                }
                Ok(Output::Written(Receipt { timestamp, sloppy: answer == Answer::Sloppy }))
            }
            (Answer::Superseded, Work::Write(write)) if write.stamping == Stamping::Caller => {
                let message = "the row holds a version that wins over this timestamp; use a later \
                    timestamp, or give none";
                Err(Error::new(ErrorKind::Superseded, message))
            }
            (Answer::Superseded, Work::Write(write)) if write.stamping == Stamping::Restored => {
                Ok(Output::Done)
            }
            (Answer::Status(status), Work::Admin(admin)) if **admin == Admin::Status => {
                Ok(Output::Status(status))
            }
            (Answer::Repaired(tally), Work::Admin(admin)) if **admin == Admin::Repair => {
                Ok(Output::Repaired(tally))
            }
            (Answer::Vitals(vitals), Work::Admin(admin)) if **admin == Admin::Vitals => {
                Ok(Output::Vitals(vitals))
            }
            (Answer::Token(token), Work::Admin(admin)) if matches!(**admin, Admin::Grant(_)) => {
                Ok(Output::Token(token))
            }
            (Answer::Done, Work::Admin(admin))
                if !matches!(
                    **admin,
                    Admin::Status | Admin::Repair | Admin::Vitals | Admin::Grant(_)
                ) =>
            {
                Ok(Output::Done)
            }
            _ => return Err(MISMATCH.into()),
        };
        self.finish(key, result);
        Ok(())
    }

    fn take_failure(&mut self, key: usize, node: usize, kind: FailureKind) {
        let operation = &mut self.operations[key];
        let objection = match kind {
            FailureKind::UnknownTable if operation.work.key().is_some() => {
                // The node that knows of the drop is the one to describe the cluster.
                operation.preferred = self.nodes[node].id;
                Objection::UnknownTable
            }
            FailureKind::Invalid | FailureKind::UnknownTable => Objection::Invalid,
            FailureKind::Forbidden => Objection::Forbidden,
            FailureKind::Unavailable
            | FailureKind::Misrouted
            | FailureKind::Overloaded
            | FailureKind::Unknown => {
                operation.maybe_applied |= kind == FailureKind::Unknown && operation.is_change();
                // Replicas share their load, so asking the next at once would only add to it.
                operation.declined |=
                    if kind == FailureKind::Overloaded { u64::MAX } else { declined_bit(node) };
                return self.nodes[node].record_decline();
            }
        };
        operation.objection = Some(objection);
        if !operation.is_change() {
            operation.attempts.clear();
        }
    }

    fn take_clock_skew(&mut self, now: Now, key: usize, node: usize, node_time: Timestamp) {
        let operation = &mut self.operations[key];
        let Work::Write(write) = &mut operation.work else { unreachable!("it answers a write") };
        let stamp = write.row.view().timestamp();
        let cause = format!(
            "timestamp {stamp} is too far from the node's time, {node_time} (microseconds since \
             1970); check the clocks"
        );
        operation.cause = Some(cause.into());
        if write.stamping == Stamping::Caller {
            operation.objection = Some(Objection::Invalid);
            return;
        }
        if write.clock_corrections == self.clock.corrections {
            self.clock.correct(now.wall, node_time, stamp, write.skew_refused);
        }
        // Only the first new stamp is free. After that it takes rounds, which are limited.
        if std::mem::replace(&mut write.skew_refused, true) {
            operation.declined = u64::MAX;
        } else {
            operation.cause = None;
        }
        operation.preferred = self.nodes[node].id;
        operation.objection.get_or_insert(Objection::ClockSkew);
    }

    /// Acts on an objection now that no attempt is out. Returns false if that ended the operation.
    pub(super) fn meet_objection(&mut self, now: Now, key: usize, objection: Objection) -> bool {
        let operation = &mut self.operations[key];
        assert!(operation.attempts.is_empty());
        let untouched = !operation.maybe_applied;
        let restampable = match &mut operation.work {
            Work::Write(write) if untouched && write.stamping == Stamping::Fresh => Some(write),
            _ => None,
        };
        match (objection, restampable) {
            (Objection::Stale { highest }, Some(write)) => {
                let stamp = self.clock.stamp_above(now.wall, highest);
                write.row = write.row.clone().restamped(stamp, write.row.view().expiry());
                write.stamping = Stamping::Raised;
                operation.cause = None;
            }
            (Objection::ClockSkew, Some(write)) => {
                let anew =
                    |old| write.ttl.map_or(old, |ttl| self.clock.read(now.wall).later_by(ttl));
                let expiry = write.row.view().expiry().map(anew);
                write.row = write.row.clone().restamped(self.clock.stamp(now.wall), expiry);
                write.clock_corrections = self.clock.corrections;
            }
            (Objection::ClockSkew, None) => {}
            (Objection::UnknownTable, _) if untouched => {
                if operation.refresh != Refresh::NotAsked {
                    operation.declined = u64::MAX;
                }
                operation.refresh = Refresh::Wanted;
                operation.table_id = None;
            }
            (Objection::Stale { .. }, None) => {
                self.fail(key, ErrorKind::Refused, "the write could not be repeated");
                return false;
            }
            (Objection::Forbidden, _) => {
                self.fail(key, ErrorKind::Refused, "not allowed");
                return false;
            }
            (Objection::UnknownTable | Objection::Invalid, _) => {
                self.fail(key, ErrorKind::Invalid, "the request is invalid");
                return false;
            }
        }
        true
    }
}

const MISMATCH: &str = "its answer does not fit the request";

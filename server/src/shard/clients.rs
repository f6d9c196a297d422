//! Requests in the native protocol: each is vetted and admitted here, then coordinated.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, Permit, Tasks};
use ringkv_wire::frame::Frame;
use ringkv_wire::message::{Admin, Answer, Failure, Operation, Query, Reply, Request, Stamping};
use ringkv_wire::vitals::RequestKind;
use ringkv_wire::{KeyRef, Row, RowRef, Timestamp, encode_rows};

use super::Shard;
use super::commits::Commits;
use super::connection::{self, Keyed, Responder};
use super::coordinator::{Plan, Source, query_bytes};
use super::meter::{Logging, Subject};
use crate::access::Need;
use crate::error::{unavailable, unknown};
use crate::mail::{self, EngineResult, ToControl};
use crate::transport::{Bearer, Channel};

/// A write that waits for this shard's log alone.
struct Logged {
    id: u64,
    timing: Option<Logging>,
    _permit: Permit,
}

impl Keyed for Request {
    fn is_get(&self) -> bool {
        matches!(self.operation, Operation::Get { .. })
    }
}

pub(super) async fn serve<E: Env>(
    shard: Rc<Shard<E>>,
    socket: Channel<E>,
    bearer: Bearer,
    group: Tasks,
) {
    let (frames, commits) = (shard.limits.client_frames.clone(), Commits::new(answer_logged));
    let refuse =
        |responder: &Responder<E>, id, failure: Failure| reply(responder, id, failure.into(), &[]);
    let handle = |responder: &Rc<Responder<E>>, frame: Frame<'_, Request>| {
        let id = frame.id;
        if let Err(failure) = start(responder, &commits, bearer, frame) {
            refuse(responder, id, failure);
        }
    };
    connection::serve(shard, socket, group, frames, handle, refuse).await;
}

#[inline]
fn need_of(operation: &Operation, body: &[u8]) -> Result<Need, Failure> {
    let table = || KeyRef::parse_prefix(body).map(KeyRef::table);
    Ok(match operation {
        Operation::Get { .. } | Operation::GetFrom { .. } | Operation::Query { .. } => {
            Need::Read(table()?)
        }
        Operation::Write { stamping: Stamping::Restored, .. } => Need::Admin,
        Operation::Write { .. } | Operation::Update { .. } => Need::Write(table()?),
        Operation::Describe => Need::Topology,
        Operation::Admin(_) => Need::Admin,
    })
}

#[inline]
fn start<E: Env>(
    responder: &Rc<Responder<E>>,
    commits: &Commits<E, Logged>,
    bearer: Bearer,
    frame: Frame<'_, Request>,
) -> Result<(), Failure> {
    let Frame { id, head: Request { epoch, timeout_ms, operation }, body } = frame;
    let shard = &responder.shard;
    if epoch > shard.epoch() {
        shard.notice_other_epoch();
        if operation != Operation::Describe {
            return Err(unavailable("this node has yet to learn of the cluster's last change"));
        }
    }
    if bearer != Bearer::Admin {
        shard.permit(bearer, need_of(&operation, body)?)?;
    }
    let timeout = Duration::from_millis(timeout_ms.into());

    match operation {
        Operation::Get { level, at_least } => {
            start_get(responder, id, body, Source::Level(level), at_least, timeout)?;
        }
        Operation::GetFrom { replica } => {
            start_get(responder, id, body, Source::Replica(replica), Timestamp(0), timeout)?;
        }
        Operation::Write { level, stamping } => {
            let row = RowRef::parse(body)?;
            let plan = shard.plan(row.key(), Source::Level(level))?;
            let (permit, deadline) = shard.admit(body.len(), timeout)?;
            if let Some(commit) = shard.write_at_once(&plan, row, stamping) {
                let timing = Logging::start(row.key(), deadline - timeout);
                commits.add(responder, commit, Logged { id, timing, _permit: permit });
                return Ok(());
            }
            let (this, row) = (responder.clone(), row.to_row());
            responder.spawn(async move {
                let subject = Subject::row(RequestKind::Write, row.view().key());
                let writing = pin!(this.shard.write(&plan, &row, stamping, deadline));
                let answer = this.shard.timed(subject, deadline - timeout, writing).await;
                reply(&this, id, answer.unwrap_or_else(Answer::from), &[]);
                drop(permit);
            });
        }
        Operation::Update { level, update } => {
            let row = RowRef::parse(body)?.to_row();
            let plan = shard.plan(row.view().key(), Source::Level(level))?;
            let ((permit, deadline), this) =
                (shard.admit(2 * (body.len() + update.size()), timeout)?, responder.clone());
            responder.spawn(async move {
                let subject = Subject::row(RequestKind::Update, row.view().key());
                let updating = pin!(this.shard.update(&plan, &row, &update, deadline));
                let answer = this.shard.timed(subject, deadline - timeout, updating).await;
                reply(&this, id, answer.unwrap_or_else(Answer::from), &[]);
                drop(permit);
            });
        }
        Operation::Query { level, query } => {
            start_query(responder, id, body, *query, Source::Level(level), timeout)?
        }
        Operation::Describe => {
            let mut cluster = Box::new(shard.routes().view.cluster.clone());
            cluster.grants.clear();
            reply(responder, id, Answer::Cluster(cluster), &[]);
        }
        Operation::Admin(command) => start_admin(responder, id, *command, timeout)?,
    }
    Ok(())
}

fn answer_logged<E: Env>(responder: &Responder<E>, write: Logged, result: &EngineResult) {
    write.timing.inspect(|timing| responder.shard.time_logged(timing, result.is_err()));
    let failed = |error: &_| unknown(format!("the row could not be stored: {error}")).into();
    reply(responder, write.id, result.as_ref().map_or_else(failed, |()| Answer::Done), &[]);
}

#[inline]
fn start_get<E: Env>(
    responder: &Rc<Responder<E>>,
    id: u64,
    body: &[u8],
    source: Source,
    at_least: Timestamp,
    timeout: Duration,
) -> Result<(), Failure> {
    let shard = &responder.shard;
    let key = KeyRef::parse_prefix(body)?;
    let plan: Plan<E> = shard.plan(key, source)?;
    if shard.get_at_once(&plan, key, at_least, |row| reply_with_row(responder, id, row)).is_some() {
        shard.count_get_at_once(key);
        return Ok(());
    }

    let (permit, deadline) = shard.admit(key.bytes().len(), timeout)?;
    let (this, key) = (responder.clone(), Box::<[u8]>::from(key.bytes()));
    responder.spawn(async move {
        let key = KeyRef::parse_prefix(&key).expect("it was parsed before");
        let getting = pin!(this.shard.get(&plan, key, at_least, deadline));
        match this
            .shard
            .timed(Subject::row(RequestKind::Get, key), deadline - timeout, getting)
            .await
        {
            Ok(row) => reply_with_row(&this, id, row.as_ref()),
            Err(failure) => reply(&this, id, failure.into(), &[]),
        }
        drop(permit);
    });
    Ok(())
}

fn start_query<E: Env>(
    responder: &Rc<Responder<E>>,
    id: u64,
    body: &[u8],
    query: Query,
    source: Source,
    timeout: Duration,
) -> Result<(), Failure> {
    let key = KeyRef::parse_prefix(body)?.bytes().to_vec();
    let ((permit, deadline), this) =
        (responder.shard.admit(query_bytes(&query), timeout)?, responder.clone());
    responder.spawn(async move {
        let key = KeyRef::parse_prefix(&key).expect("it was parsed before");
        let querying = pin!(this.shard.query(key, &query, source, deadline));
        match this.shard.timed(Subject::query(&query, key), deadline - timeout, querying).await {
            Ok(page) => {
                let answer = Answer::Page { cursor: page.reached.map(Box::new) };
                reply(&this, id, answer, &encode_rows(page.rows.iter()));
            }
            Err(failure) => reply(&this, id, failure.into(), &[]),
        }
        drop(permit);
    });
    Ok(())
}

fn start_admin<E: Env>(
    responder: &Rc<Responder<E>>,
    id: u64,
    command: Admin,
    timeout: Duration,
) -> Result<(), Failure> {
    if let Admin::CreateTable(spec) = &command {
        spec.validate().map_err(crate::error::invalid)?;
    }
    let name_bytes = if let Admin::DropTable { name } = &command { name.len() } else { 0 };
    let (permit, deadline) = responder.shard.admit(name_bytes, timeout)?;
    let this = responder.clone();
    responder.spawn(async move {
        let message = |reply| ToControl::Admin { command, deadline, reply };
        let answer = mail::ask(&this.shard.env, &this.shard.control, message).await;
        reply(&this, id, answer.unwrap_or_else(|| unknown("the node is stopping").into()), &[]);
        drop(permit);
    });
    Ok(())
}

#[inline]
fn reply_with_row<E: Env>(responder: &Responder<E>, id: u64, row: Option<&Row>) {
    let answer = if row.is_some() { Answer::Found } else { Answer::Absent };
    reply(responder, id, answer, row.map_or(&[], |row| row.view().bytes()));
}

#[inline]
fn reply<E: Env>(responder: &Responder<E>, id: u64, answer: Answer, body: &[u8]) {
    let epoch = responder.shard.epoch();
    let refusal = |failure: Failure| Reply { epoch, answer: failure.into() };
    responder.send(id, &Reply { epoch, answer }, body, refusal);
}

//! What the data routes share: whom a request is about, its body, and brief retries of a refusal.

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use ringkv_env::{Env, Permit};
use ringkv_wire::json::Record;
use ringkv_wire::limits::{BATCH_BYTES_MAX, BATCH_ROWS_MAX};
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::{Conflicts, DEFAULT_TABLE, RowError, TableId, encode_key};
use serde_json::Value;
use serde_json::value::RawValue;

use super::parameters::Parameters;
use super::problem::Problem;
use crate::error::unavailable;
use crate::shard::Shard;
use crate::shard::coordinator::Source;
use crate::shard::meter::Subject;

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough in all to outlast a change of epoch, or the pause before a peer is dialled again.
const RETRY_PAUSES_MS: [u64; 3] = [20, 60, 200];
pub(super) const TIMESTAMP_HEADER: &str = "ringkv-timestamp";
pub(super) const CONTEXT_HEADER: &str = "ringkv-context";

pub(super) struct Call<'a, E: Env> {
    pub(super) shard: &'a Rc<Shard<E>>,
    pub(super) table: TableId,
    pub(super) conflicts: Conflicts,
    /// The rest of the path.
    pub(super) key: Vec<u8>,
    pub(super) parameters: Parameters,
}

impl<'a, E: Env> Call<'a, E> {
    pub(super) fn new(
        shard: &'a Rc<Shard<E>>,
        head: &Parts,
        key: &str,
        allowed: &[&str],
    ) -> Result<Self, Problem> {
        let mut parameters = Parameters::parse(head.uri.query().unwrap_or_default(), allowed)?;
        if let Some(context) =
            head.headers.get(CONTEXT_HEADER).filter(|_| parameters.context.is_none())
        {
            parameters.set("context", context.as_bytes().into())?;
        }
        let routes = shard.routes();
        let table =
            routes.view.cluster.table_named(parameters.table.as_deref().unwrap_or(DEFAULT_TABLE));
        let (table, key) = (table.map_err(Problem::invalid)?, percent_decode_str(key).collect());
        Ok(Self { shard, table: table.id, conflicts: table.spec.conflicts, key, parameters })
    }

    pub(super) fn source(&self) -> Result<Source, Problem> {
        let Some(name) = &self.parameters.replica else {
            return Ok(Source::Level(self.parameters.consistency));
        };
        Ok(Source::Replica(
            self.shard.routes().view.cluster.member_named(name).map_err(Problem::invalid)?.id,
        ))
    }

    pub(super) fn encode_key(&self, key: &[u8], sort: &[u8]) -> Result<Vec<u8>, RowError> {
        let mut encoded = Vec::new();
        encode_key(&mut encoded, self.table, key, sort).map(|()| encoded)
    }

    /// The entries of the list `name`, which is all that the body's JSON object holds.
    pub(super) async fn records(
        &self,
        body: Incoming,
        name: &str,
        fields: &[&str],
    ) -> Result<(Vec<Record>, Permit), Problem> {
        let (body, room) = upload(self.shard, body, (BATCH_BYTES_MAX, RowError::BatchSize)).await?;
        // Entries are left as text until their turn, since a tree of values is many times as large.
        let shape = |cause: &dyn std::fmt::Display| {
            Problem::invalid(format!("the body must be {{\"{name}\": [...]}}: {cause}"))
        };
        let mut object: BTreeMap<&str, Vec<&RawValue>> =
            serde_json::from_slice(&body).map_err(|error| shape(&error))?;
        let entries = object
            .remove(name)
            .filter(|_| object.is_empty())
            .ok_or_else(|| shape(&"that field is missing, or there are others"))?;
        if entries.len() > BATCH_ROWS_MAX {
            return Err(RowError::BatchSize.into());
        }
        let mut records = Vec::new();
        for (number, entry) in (1..).zip(entries) {
            let record =
                serde_json::from_str::<Value>(entry.get()).map_err(|error| error.to_string());
            let record = record.and_then(|value| Record::parse(value, fields));
            records.push(
                record.map_err(|cause| Problem::invalid(format!("entry {number}: {cause}")))?,
            );
            self.shard.env.pace().await;
        }
        Ok((records, room))
    }
}

/// Reads a body, once there is room for as much as it may turn out to be.
pub(super) async fn upload<E: Env>(
    shard: &Shard<E>,
    body: Incoming,
    (limit, too_large): (usize, RowError),
) -> Result<(Bytes, Permit), Problem> {
    let bytes_max = body.size_hint().exact().unwrap_or(limit as u64);
    if bytes_max > limit as u64 {
        return Err(too_large.into());
    }
    let collect = async {
        let room = shard.limits.client_frames.large.take(bytes_max as usize).await;
        match Limited::new(body, limit).collect().await {
            Ok(value) => Ok((value.to_bytes(), room)),
            Err(error) if error.is::<LengthLimitError>() => Err(too_large.into()),
            Err(error) => Err(Problem::invalid(format!("the body did not arrive whole: {error}"))),
        }
    };
    let collected = shard.env.before(shard.env.now() + UPLOAD_TIMEOUT, collect).await;
    collected.ok_or_else(|| unavailable(format!("the body took over {UPLOAD_TIMEOUT:?}")))?
}

/// Repeats only attempts that changed nothing.
pub(super) async fn retrying<E: Env, T>(
    shard: &Shard<E>,
    subject: Subject<'_>,
    deadline: Duration,
    attempt: impl AsyncFn() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut pauses = RETRY_PAUSES_MS.into_iter().map(Duration::from_millis);
    loop {
        match (shard.timed(subject, shard.env.now(), pin!(attempt())).await, pauses.next()) {
            (Err(Failure { kind: FailureKind::Unavailable, .. }), Some(pause))
                if shard.env.now() + pause < deadline =>
            {
                shard.env.sleep(pause).await;
            }
            (result, _) => return result,
        }
    }
}

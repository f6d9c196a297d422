//! `GET`, `PUT` and `DELETE` on `/kv/{key}`. The node does what the client library would: it
//! stamps a write, restamps it once if it is stale, and retries a refusal briefly.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::HeaderValue;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use ringkv_env::{Env, Permit};
use ringkv_wire::limits::VALUE_BYTES_MAX;
use ringkv_wire::message::{Answer, Failure, FailureKind, Stamping};
use ringkv_wire::{
    DEFAULT_TABLE, KeyRef, Kind, RowError, RowFields, TableId, Timestamp, encode_key,
};

use super::parameters::Parameters;
use super::problem::Problem;
use super::{Response, respond};
use crate::error::unavailable;
use crate::shard::Shard;
use crate::shard::coordinator::Source;

pub(super) const PREFIX: &str = "/kv/";

const TIMEOUT: Duration = Duration::from_secs(5);
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough in all to outlast a change of epoch, or the pause before a peer is dialled again.
const RETRY_PAUSES_MS: [u64; 3] = [20, 60, 200];
const TIMESTAMP_HEADER: &str = "ringkv-timestamp";
const SLOPPY_HEADER: &str = "ringkv-sloppy";

/// The row that a request is about.
struct Target {
    table: TableId,
    key: Vec<u8>,
    parameters: Parameters,
}

pub(super) async fn handle<E: Env>(
    shard: &Rc<Shard<E>>,
    request: Request<Incoming>,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let target = |allowed: &[&str]| {
        let parameters = Parameters::parse(head.uri.query().unwrap_or_default(), allowed)?;
        let routes = shard.routes();
        let table =
            routes.view.cluster.table_named(parameters.table.as_deref().unwrap_or(DEFAULT_TABLE));
        let key = percent_decode_str(&head.uri.path()[PREFIX.len()..]).collect();
        Ok::<_, Problem>(Target { table: table.map_err(Problem::invalid)?.id, key, parameters })
    };
    let write_target = || target(&["table", "sort", "consistency", "timestamp"]);

    match head.method {
        Method::GET | Method::HEAD => {
            get(shard, target(&["table", "sort", "consistency", "min-timestamp", "replica"])?).await
        }
        Method::PUT => {
            let target = write_target()?;
            let (value, _room) = upload(shard, body).await?;
            write(shard, target, Kind::Value, &value).await
        }
        Method::DELETE => write(shard, write_target()?, Kind::Tombstone, &[]).await,
        _ => Err(Problem::method_not_allowed("GET, HEAD, PUT, DELETE")),
    }
}

async fn get<E: Env>(shard: &Rc<Shard<E>>, target: Target) -> Result<Response, Problem> {
    let Target { table, key: partition, parameters } = target;
    let mut encoded = Vec::new();
    encode_key(&mut encoded, table, &partition, &parameters.sort)?;
    let key = KeyRef::parse_prefix(&encoded)?;
    let source = match &parameters.replica {
        None => Source::Level(parameters.consistency),
        Some(name) => Source::Replica(
            shard.routes().view.cluster.member_named(name).map_err(Problem::invalid)?.id,
        ),
    };

    let (_permit, deadline) = shard.admit(encoded.len(), TIMEOUT)?;
    let at_least = parameters.min_timestamp.unwrap_or_default();
    let attempt = async || shard.get(&shard.plan(key, source)?, key, at_least, deadline).await;
    let row = retrying(shard, deadline, attempt).await?;
    let row = row.ok_or_else(|| Problem::not_found("no such key"))?;

    let timestamp = row.view().timestamp();
    let mut response = respond(StatusCode::OK, "application/octet-stream", row.into_value());
    response.headers_mut().insert(TIMESTAMP_HEADER, timestamp.0.into());
    Ok(response)
}

/// Reads a value, once there is room for as much as it may turn out to be.
async fn upload<E: Env>(shard: &Shard<E>, body: Incoming) -> Result<(Bytes, Permit), Problem> {
    let bytes_max = body.size_hint().exact().unwrap_or(VALUE_BYTES_MAX as u64);
    if bytes_max > VALUE_BYTES_MAX as u64 {
        return Err(RowError::ValueTooLarge.into());
    }
    let collect = async {
        let room = shard.limits.client_frames.take(bytes_max as usize).await;
        match Limited::new(body, VALUE_BYTES_MAX).collect().await {
            Ok(value) => Ok((value.to_bytes(), room)),
            Err(error) if error.is::<LengthLimitError>() => Err(RowError::ValueTooLarge.into()),
            Err(error) => Err(Problem::invalid(format!("the body did not arrive whole: {error}"))),
        }
    };
    let collected = shard.env.before(shard.env.now() + UPLOAD_TIMEOUT, collect).await;
    collected.ok_or_else(|| unavailable(format!("the body took over {UPLOAD_TIMEOUT:?}")))?
}

async fn write<E: Env>(
    shard: &Rc<Shard<E>>,
    target: Target,
    kind: Kind,
    value: &[u8],
) -> Result<Response, Problem> {
    let Target { table, key, parameters } = &target;
    let (_permit, deadline) = shard.admit(value.len(), TIMEOUT)?;
    let (mut stamping, mut timestamp) = match parameters.timestamp {
        Some(timestamp) => (Stamping::Caller, timestamp),
        None => (Stamping::Fresh, Timestamp(shard.env.wall_micros())),
    };
    let is_sloppy = loop {
        let (table, sort) = (*table, &parameters.sort);
        let row = RowFields { table, key, sort, timestamp, kind, value, ..Default::default() }
            .encode()?;
        let attempt = async || {
            let plan = shard.plan(row.view().key(), Source::Level(parameters.consistency))?;
            shard.write(&plan, &row, stamping, deadline).await
        };
        match retrying(shard, deadline, attempt).await? {
            Answer::Done => break false,
            Answer::Sloppy => break true,
            // A raised stamp is not checked, so this does not go on.
            Answer::Stale { highest } => (stamping, timestamp) = (Stamping::Raised, highest.next()),
            Answer::Superseded => return Err(Problem::superseded()),
            _ => return Err(unavailable("the node's clock jumped; try again").into()),
        }
    };

    let mut response = Response::new(Full::default());
    *response.status_mut() = StatusCode::NO_CONTENT;
    if is_sloppy {
        response.headers_mut().insert(SLOPPY_HEADER, HeaderValue::from_static("true"));
    }
    response.headers_mut().insert(TIMESTAMP_HEADER, timestamp.0.into());
    Ok(response)
}

/// Repeats only attempts that changed nothing.
async fn retrying<E: Env, T>(
    shard: &Shard<E>,
    deadline: Duration,
    attempt: impl AsyncFn() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut pauses = RETRY_PAUSES_MS.into_iter().map(Duration::from_millis);
    loop {
        match (attempt().await, pauses.next()) {
            (Err(Failure { kind: FailureKind::Unavailable, .. }), Some(pause))
                if shard.env.now() + pause < deadline =>
            {
                shard.env.sleep(pause).await;
            }
            (result, _) => return result,
        }
    }
}

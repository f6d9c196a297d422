//! Gets, scans and lookups.

use futures_util::future::join_all;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use ringkv_env::Env;
use ringkv_wire::limits::BATCH_BYTES_MAX;
use ringkv_wire::message::{Query, Target};
use ringkv_wire::state::State;
use ringkv_wire::vitals::RequestKind;
use ringkv_wire::{KeyRef, Row, json};
use serde_json::{Value, json};

use super::call::{CONTEXT_HEADER, Call, TIMEOUT, TIMESTAMP_HEADER, retrying};
use super::problem::Problem;
use super::{Response, respond, respond_json};
use crate::shard::coordinator::query_bytes;
use crate::shard::meter::Subject;

const LIMIT_DEFAULT: u32 = 1000;
const GETS_AT_ONCE: usize = 16;

impl<E: Env> Call<'_, E> {
    async fn row(&self, key: &[u8], sort: &[u8]) -> Result<Option<Row>, Problem> {
        let (shard, source, encoded) = (self.shard, self.source()?, self.encode_key(key, sort)?);
        let (key, at_least) =
            (KeyRef::parse_prefix(&encoded)?, self.parameters.min_timestamp.unwrap_or_default());
        let (_permit, deadline) = shard.admit(encoded.len(), TIMEOUT)?;
        let attempt = async || shard.get(&shard.plan(key, source)?, key, at_least, deadline).await;
        Ok(retrying(shard, Subject::row(RequestKind::Get, key), deadline, attempt).await?)
    }

    pub(super) async fn get(self) -> Result<Response, Problem> {
        let row = self.row(&self.key, &self.parameters.sort).await?;
        let row = row.ok_or_else(|| Problem::not_found("no such key"))?;
        let mut response = match json::plain_value(&row) {
            Some(value) => respond(StatusCode::OK, "application/octet-stream", value),
            None => respond_json(StatusCode::MULTIPLE_CHOICES, &json::from_row(&row)),
        };
        let context = State::of(&row).map(|state| state.context(row.view().key()).to_string());
        let headers = response.headers_mut();
        headers.insert(TIMESTAMP_HEADER, row.view().timestamp().0.into());
        if let Some(context) = context.and_then(|context| HeaderValue::try_from(context).ok()) {
            headers.insert(CONTEXT_HEADER, context);
        }
        Ok(response)
    }

    pub(super) async fn get_many(self, body: Incoming) -> Result<Response, Problem> {
        let (keys, _room) = self.records(body, "keys", &["key", "sort"]).await?;
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for keys in keys.chunks(GETS_AT_ONCE) {
            for row in join_all(keys.iter().map(|it| self.row(&it.key, &it.sort))).await {
                let row = row?;
                bytes += row.as_ref().map_or(0, |row| row.view().bytes().len());
                rows.push(row.as_ref().map_or(Value::Null, json::from_row));
            }
            if bytes > BATCH_BYTES_MAX {
                return Err(Problem::invalid(
                    "those rows are over 16 MiB together; ask for fewer at a time",
                ));
            }
        }
        Ok(respond_json(StatusCode::OK, &json!({ "rows": rows })))
    }

    pub(super) async fn scan(mut self) -> Result<Response, Problem> {
        let key = self.encode_key(&self.key, &self.parameters.sort)?;
        let target =
            Target::Partition { to: self.parameters.to.take(), reverse: self.parameters.reverse };
        self.page(&key, target).await
    }

    /// The call's key is the term.
    pub(super) async fn lookup(self, name: String) -> Result<Response, Problem> {
        self.page(&self.encode_key(b"*", &[])?, Target::Term { name, term: self.key.clone() }).await
    }

    async fn page(&self, key: &[u8], target: Target) -> Result<Response, Problem> {
        let (shard, source, key) = (self.shard, self.source()?, KeyRef::parse_prefix(key)?);
        let limit = self.parameters.limit.unwrap_or(LIMIT_DEFAULT);
        let query = Query { target, limit, cursor: self.parameters.cursor.clone() };
        let (_permit, deadline) = shard.admit(2 * query_bytes(&query), TIMEOUT)?;
        let page = retrying(shard, Subject::query(&query, key), deadline, async || {
            shard.query(key, &query, source, deadline).await
        })
        .await?;
        let mut rows = Vec::new();
        for row in &page.rows {
            rows.push(json::from_row(row).to_string());
            shard.env.pace().await;
        }
        let cursor = json!(page.reached.map(|cut| cut.to_string()));
        let body = format!("{{\"rows\":[{}],\"cursor\":{cursor}}}\n", rows.join(","));
        Ok(respond(StatusCode::OK, "application/json", body.into()))
    }
}

//! Rows as JSON, the same over HTTP and on the command line.
//!
//! Bytes that are not UTF-8 go under `NAME_base64`, or in a list as `{"base64": ...}`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::limits::VALUE_BYTES_MAX;
use crate::state::State;
use crate::{Kind, Row, RowError, RowFields, Timestamp};

/// What a write needs of one row. Parts that are missing are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub key: Vec<u8>,
    pub sort: Vec<u8>,
    /// With their expiries. A delete has none, and only siblings are several.
    pub values: Vec<(Vec<u8>, Option<Timestamp>)>,
    pub terms: Vec<(String, Vec<u8>)>,
}

/// What a get shows: a value, a counter's decimal or a set's JSON array. `None` for several siblings.
pub fn plain_value(row: &Row) -> Option<Bytes> {
    let Some(state) = State::of(row) else { return Some(row.clone().into_value()) };
    match row.view().kind() {
        Kind::Counter => Some(state.count().to_string().into()),
        Kind::Set => {
            Some(Value::from_iter(state.members().iter().map(|it| listed(it))).to_string().into())
        }
        _ => state.items().next().filter(|_| state.items().count() == 1).map(|it| it.value.clone()),
    }
}

pub fn from_row(row: &Row) -> Value {
    let (view, state, mut object) = (row.view(), State::of(row), Map::new());
    set_bytes(&mut object, "key", view.key().partition());
    set_bytes(&mut object, "sort", view.key().sort());
    match &state {
        Some(state) if view.kind() == Kind::Siblings => {
            let siblings =
                state.items().map(|item| with_value(Map::new(), &item.value, item.expiry));
            object.insert("siblings".into(), siblings.collect());
        }
        _ => {
            object = with_value(object, &plain_value(row).unwrap_or_default(), view.expiry());
            object.insert("timestamp".into(), view.timestamp().0.into());
        }
    }
    object.extend(
        state.map(|state| ("context".into(), state.context(view.key()).to_string().into())),
    );
    for (name, term) in view.terms() {
        let index = object.entry("index").or_insert_with(|| json!({}));
        match &mut index[String::from_utf8_lossy(name).as_ref()] {
            none @ Value::Null => *none = listed(term),
            Value::Array(terms) => terms.push(listed(term)),
            one => *one = json!([one.take(), listed(term)]),
        }
    }
    object.into()
}

fn with_value(
    mut object: Map<String, Value>,
    value: &[u8],
    expiry: Option<Timestamp>,
) -> Map<String, Value> {
    set_bytes(&mut object, "value", value);
    object.extend(expiry.map(|expiry| ("expiry".into(), expiry.0.into())));
    object
}

fn set_bytes(object: &mut Map<String, Value>, name: &str, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => object.insert(name.into(), text.into()),
        Err(_) => object.insert(format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    };
}

fn listed(bytes: &[u8]) -> Value {
    str::from_utf8(bytes)
        .map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Into::into)
}

/// The errors here are for users.
impl Record {
    /// Checks it against the limits on a row.
    pub fn validate(&self) -> Result<(), RowError> {
        let terms =
            &Vec::from_iter(self.terms.iter().map(|(name, term)| (name.as_bytes(), &term[..])));
        RowFields { key: &self.key, sort: &self.sort, terms, ..Default::default() }.encode()?;
        let fits = self.values.iter().all(|(value, _)| value.len() <= VALUE_BYTES_MAX);
        if fits { Ok(()) } else { Err(RowError::ValueTooLarge) }
    }

    /// What a row of a batch may have.
    pub const BATCH_FIELDS: &[&str] = &["sort", "value", "index", "delete"];

    /// A field that is not `allowed` is an error, so that a misspelling never changes the meaning.
    pub fn parse(value: Value, allowed: &[&str]) -> Result<Self, String> {
        let Value::Object(mut object) = value else { return Err("a row is a JSON object".into()) };
        if let Some(name) = object.keys().find(|name| !allowed.contains(&plain(name))) {
            return Err(format!("unknown field {name:?}; a row here has {}", allowed.join(", ")));
        }
        let mut record = Self {
            key: take_bytes(&mut object, "key")?.unwrap_or_default(),
            sort: take_bytes(&mut object, "sort")?.unwrap_or_default(),
            ..Self::default()
        };
        let expiry = object
            .remove("expiry")
            .map(|it| it.as_u64().map(Timestamp).ok_or("expiry is microseconds since 1970"));
        let expiry = expiry.transpose()?;
        record.values.extend(take_bytes(&mut object, "value")?.map(|value| (value, expiry)));
        for sibling in object.remove("siblings").map(list).unwrap_or_default() {
            record.values.extend(Self::parse(sibling, &["value", "expiry"])?.values);
        }
        let is_delete = object
            .get("delete")
            .map_or(Some(false), Value::as_bool)
            .ok_or("delete is true or false")?;
        if allowed.contains(&"value") && is_delete != record.values.is_empty() {
            return Err(
                if is_delete { "a delete has no value" } else { "the row has no value" }.into()
            );
        }
        match object.remove("index") {
            None => {}
            Some(_) if is_delete => return Err("a delete has no index".into()),
            Some(Value::Object(index)) => {
                for (name, terms) in index {
                    record
                        .terms
                        .extend(members(terms)?.into_iter().map(|term| (name.clone(), term)));
                }
            }
            Some(_) => return Err("index is an object of NAME: TERM".into()),
        }
        Ok(record)
    }
}

/// The field of which `name` may be the form in base64.
fn plain(name: &str) -> &str {
    name.strip_suffix("_base64").filter(|it| ["key", "sort", "value"].contains(it)).unwrap_or(name)
}

/// The bytes in a list, or of its only entry.
pub fn members(value: Value) -> Result<Vec<Vec<u8>>, String> {
    let member = |value| match value {
        Value::String(text) => Ok(text.into_bytes()),
        Value::Object(mut object) if object.len() == 1 => {
            decoded(object.remove("base64").unwrap_or_default())
        }
        other => Err(format!("{other} must be text")),
    };
    list(value).into_iter().map(member).collect()
}

fn list(value: Value) -> Vec<Value> {
    match value {
        Value::Array(values) => values,
        one => vec![one],
    }
}

fn decoded(value: Value) -> Result<Vec<u8>, String> {
    let text = value.as_str().ok_or("base64 must be text")?;
    BASE64_STANDARD.decode(text).map_err(|error| format!("bad base64: {error}"))
}

fn take_bytes(object: &mut Map<String, Value>, name: &str) -> Result<Option<Vec<u8>>, String> {
    match (object.remove(name), object.remove(&format!("{name}_base64"))) {
        (Some(Value::String(text)), None) => Ok(Some(text.into_bytes())),
        (None, encoded) => encoded.map(decoded).transpose(),
        _ => Err(format!("{name} must be text, or else be given as {name}_base64")),
    }
}

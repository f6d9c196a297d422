//! HTTP/1.1 on hyper. `reads` and `writes` call the same coordinator as the native protocol.

mod call;
mod guard;
mod metrics;
mod parameters;
mod problem;
mod reads;
mod strangers;
mod stream;
mod writes;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use ringkv_env::{Env, Socket, Tasks};
use ringkv_wire::TableId;

use self::call::Call;
use self::problem::Problem;
pub(super) use self::strangers::Strangers;
use self::stream::Stream;
use super::Shard;
use super::connection::GRACE;
use crate::access::{self, Need};
use crate::transport::{Bearer, Channel};

type Response = hyper::Response<Full<Bytes>>;

/// A connection that finishes no request for one to two of these is closed.
const IDLE: Duration = Duration::from_secs(60);
/// Room for a key and a sort key at their limits, fully percent-encoded, and ordinary headers.
const HEAD_BYTES_MAX: usize = 128 << 10;

pub(super) async fn serve<E: Env>(
    shard: Rc<Shard<E>>,
    socket: Channel<E>,
    group: Tasks,
    on_loopback: bool,
) {
    let (env, active, refused_upload) = (&shard.env, Cell::new(false), Cell::new(false));
    let (is_secure, known_by) =
        (shard.routes().identity().is_secure(), env.now() + strangers::PATIENCE);
    let stranger = RefCell::new(None);
    if is_secure {
        let admitted = group.unless_stopped(env.before(known_by, shard.limits.strangers.admit()));
        let Some(Some(Some(room))) = admitted.await else { return };
        stranger.replace(Some(room));
    }
    let service = service_fn(|request: Request<Incoming>| async {
        let bearer = identify(&shard, request.headers());
        let is_known = bearer.is_ok();
        stranger.borrow_mut().take_if(|_| is_known);
        let has_body = !request.body().is_end_stream();
        let routed = route(&shard, request, bearer, on_loopback && !is_secure).await;
        refused_upload.set(has_body && routed.is_err());
        let mut response = routed.unwrap_or_else(Problem::into_response);
        // Stored bytes must never be taken for a page or a script.
        let nosniff = HeaderValue::from_static("nosniff");
        response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, nosniff);
        if !is_known {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        active.set(true);
        Ok::<_, Infallible>(response)
    });
    let mut options = http1::Builder::new();
    options.half_close(true).title_case_headers(true).max_buf_size(HEAD_BYTES_MAX);
    let mut connection = pin!(options.serve_connection(Stream::new(&socket), service));

    let until_idle = async {
        if is_secure
            && (env.before(known_by, connection.as_mut()).await.is_some()
                || stranger.borrow().is_some())
        {
            return;
        }
        while env.before(env.now() + IDLE, connection.as_mut()).await.is_none() && active.take() {}
    };
    if group.unless_stopped(until_idle).await.is_none() {
        connection.as_mut().graceful_shutdown();
        env.before(env.now() + GRACE, connection).await;
    }
    let linger = async {
        socket.drained(0).await;
        // Closing on a client that is still uploading would reset it before it reads the refusal.
        while refused_upload.get() && matches!(socket.receive(&mut Vec::new()).await, Ok(1..)) {}
    };
    env.before(env.now() + GRACE, linger).await;
}

fn identify<E: Env>(shard: &Shard<E>, headers: &HeaderMap) -> Result<Bearer, String> {
    let words = headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
    let token = words.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let routes = shard.routes();
    access::identify(routes.identity(), &routes.view.cluster, token.map(|(_, token)| token.trim()))
}

async fn route<E: Env>(
    shard: &Rc<Shard<E>>,
    request: Request<Incoming>,
    bearer: Result<Bearer, String>,
    on_loopback: bool,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let path = head.uri.path().strip_prefix('/').unwrap_or_default();
    let (name, key) = path.split_once('/').unwrap_or((path, ""));
    let method = if head.method == Method::HEAD { Method::GET } else { head.method.clone() };
    match (path, &method) {
        // A node accepts connections only once its log is replayed.
        ("ready", &Method::GET) if !shard.is_full_member() => {
            return Err(crate::error::unavailable(
                "this node is not a full member; see `ringkv status`",
            )
            .into());
        }
        ("health" | "ready", &Method::GET) => {
            return Ok(respond(StatusCode::OK, "text/plain", "ok\n".into()));
        }
        _ => {}
    }
    let bearer = bearer.map_err(Problem::unauthenticated)?;
    let need: fn(TableId) -> Need =
        if method == Method::GET || name == "get" { Need::Read } else { Need::Write };
    let call = |key, allowed: &[&str]| {
        guard::refuse_web_pages(&head.headers, on_loopback)?;
        let call = Call::new(shard, &head, key, allowed)?;
        shard.permit(bearer, need(call.table))?;
        Ok::<_, Problem>(call)
    };
    match (name, method) {
        ("metrics", Method::GET) if path == name => {
            guard::refuse_web_pages(&head.headers, on_loopback)?;
            Box::pin(metrics::serve(shard)).await
        }
        ("kv", Method::GET) => call(key, &["sort", "min-timestamp", "replica"])?.get().await,
        ("kv", Method::PUT) => {
            call(key, &["sort", "timestamp", "ttl", "index", "context"])?.put(body).await
        }
        ("kv", Method::DELETE) => call(key, &["sort", "timestamp", "context"])?.delete().await,
        ("kv", _) => Err(Problem::method_not_allowed("GET, HEAD, PUT, DELETE")),
        ("get", Method::POST) if key.is_empty() => Box::pin(call(key, &[])?.get_many(body)).await,
        ("batch", Method::POST) => Box::pin(call(key, &["ttl"])?.batch(body)).await,
        ("incr", Method::POST) => Box::pin(call(key, &["sort", "delta"])?.increment()).await,
        ("set", Method::POST) => {
            Box::pin(call(key, &["sort", "add", "remove", "context"])?.change_set()).await
        }
        ("get" | "batch" | "incr" | "set", method) if method != Method::POST => {
            Err(Problem::method_not_allowed("POST"))
        }
        ("scan", Method::GET) => {
            Box::pin(call(key, &["from", "to", "reverse", "limit", "cursor"])?.scan()).await
        }
        ("lookup", Method::GET) if let Some((index, term)) = key.split_once('/') => {
            let index = percent_decode_str(index).decode_utf8_lossy().into_owned();
            Box::pin(call(term, &["limit", "cursor"])?.lookup(index)).await
        }
        ("health" | "ready" | "metrics" | "scan" | "lookup", method) if method != Method::GET => {
            Err(Problem::method_not_allowed("GET, HEAD"))
        }
        _ => Err(Problem::not_found(
            "no such route; use /kv, /batch, /scan, /incr or /set with /{key}, /lookup/{name}/{term}, /get, /metrics, /health or /ready",
        )),
    }
}

fn respond_json(status: StatusCode, body: &serde_json::Value) -> Response {
    respond(status, "application/json", format!("{body}\n").into())
}

fn respond(status: StatusCode, content_type: &'static str, body: Bytes) -> Response {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

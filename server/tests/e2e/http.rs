//! The HTTP API, over plain sockets.

use std::io::{Read, Write};
use std::net::TcpStream;

use ringkv_client::WriteOptions;
use ringkv_client::limits::VALUE_BYTES_MAX;

use crate::harness::{Cluster, Node, PATIENCE};

struct Response {
    status: u16,
    head: String,
    body: Vec<u8>,
}

impl Response {
    fn timestamp(&self) -> u64 {
        let header = self.head.lines().find_map(|line| line.strip_prefix("Ringkv-Timestamp: "));
        header.unwrap().parse().unwrap()
    }

    #[track_caller]
    fn assert_error(&self, status: u16, kind: &str, cause: &str) {
        let body: serde_json::Value = serde_json::from_slice(&self.body).unwrap();
        assert_eq!((self.status, body["error"].as_str().unwrap()), (status, kind), "{body}");
        assert!(body["message"].as_str().unwrap().contains(cause), "{body}");
    }
}

fn raw(node: &Node, line: &str, headers: &str, body: &[u8]) -> Response {
    let mut stream = TcpStream::connect(node.port_above(2)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(stream, "{line} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n\r\n").unwrap();
    stream.write_all(body).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();

    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    let head_end = bytes.windows(4).position(|four| four == b"\r\n\r\n").unwrap();
    let head = String::from_utf8(bytes[..head_end].to_vec()).unwrap();
    Response { status: head[9..12].parse().unwrap(), head, body: bytes[head_end + 4..].to_vec() }
}

fn http(node: &Node, line: &str, body: &[u8]) -> Response {
    raw(node, line, &format!("Host: localhost\r\nContent-Length: {}", body.len()), body)
}

#[test]
fn any_node_serves_rows_that_the_native_client_shares() {
    let cluster = Cluster::with_shards(&[2, 1, 3]);
    let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
    assert_eq!((http(a, "GET /health", b"").status, http(a, "GET /ready", b"").status), (200, 200));

    for value in [vec![], b"<html>\0\xff".to_vec(), vec![7; VALUE_BYTES_MAX]] {
        let put = http(a, "PUT /kv/a+b%2Fc/%FF?sort=x+y%2B", &value);
        assert_eq!(put.status, 204);
        let got = http(c, "GET /kv/a%2Bb/c/%ff?consistency=ALL&sort=x%20y%2b", b"");
        assert_eq!((got.status, got.timestamp()), (200, put.timestamp()));
        assert!(got.body == value && got.head.contains("application/octet-stream"));
    }
    let options = WriteOptions { sort: b"x y+", ..Default::default() };
    cluster.client().put_with(b"a+b/c/\xff", "native", options).unwrap();
    assert_eq!(http(b, "GET /kv/a+b/c/%FF?sort=x+y%2B", b"").body, b"native");

    assert_eq!(http(b, "DELETE /kv/a+b/c/%FF?sort=x+y%2B", b"").status, 204);
    http(a, "GET /kv/a+b/c/%FF?sort=x+y%2B", b"").assert_error(404, "not_found", "key");
}

#[test]
fn a_write_wins_over_a_timestamp_from_the_near_future() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let ahead = http(node, "PUT /kv/k", b"now").timestamp() + 4_900_000;
    assert_eq!(http(node, &format!("PUT /kv/k?timestamp={ahead}"), b"ahead").status, 204);
    assert!(http(node, "PUT /kv/k", b"later").timestamp() > ahead);
    http(node, &format!("PUT /kv/k?timestamp={ahead}"), b"old").assert_error(
        409,
        "superseded",
        "newer",
    );
    assert_eq!(http(node, "GET /kv/k", b"").body, b"later");
}

#[test]
fn bad_requests_name_their_cause_and_store_nothing() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    for (line, cause) in [
        ("PUT /kv/", "empty"),
        ("PUT /kv/k?table=nope", "ringkv table create"),
        ("PUT /kv/k?tabel=default", "\"tabel\""),
        ("PUT /kv/k?sort=a&sort=b", "twice"),
        ("PUT /kv/k?consistency=most", "quorum"),
        ("PUT /kv/k?consistency=4", "keeps 3"),
        ("PUT /kv/k?timestamp=1800000000000000000", "microseconds"),
        ("GET /kv/k?replica=nobody", "ringkv status"),
    ] {
        http(node, line, b"v").assert_error(400, "invalid", cause);
    }
    http(node, "POST /kv/k", b"v").assert_error(405, "invalid", "PUT");
    raw(node, "PUT /kv/k", "Content-Length: 9", b"cut").assert_error(400, "invalid", "whole");

    let large = vec![0; VALUE_BYTES_MAX + 1];
    http(node, "PUT /kv/k", &large).assert_error(413, "too_large", "chunks");
    let chunked = [format!("{:x}\r\n", large.len()).as_bytes(), &large, b"\r\n0\r\n\r\n"].concat();
    raw(node, "PUT /kv/k", "Transfer-Encoding: chunked", &chunked).assert_error(
        413,
        "too_large",
        "chunks",
    );
    assert_eq!(http(node, "GET /kv/k", b"").status, 404);
}

#[test]
fn a_web_page_can_neither_read_nor_write() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    http(node, "PUT /kv/k", b"private");
    for headers in
        ["Origin: https://a.example", "Host: a.example:7402", "Sec-Fetch-Site: cross-site"]
    {
        for line in ["GET /kv/k", "DELETE /kv/k"] {
            assert_eq!(raw(node, line, headers, b"").status, 403, "{headers}");
        }
    }
    assert_eq!(
        raw(node, "GET /kv/k", "Host: [::1]:7402\r\nSec-Fetch-Site: none", b"").body,
        b"private"
    );
}

#[test]
fn without_a_quorum_requests_are_refused() {
    let mut cluster = Cluster::start(2);
    cluster.nodes[1].kill();
    let node = &cluster.nodes[0];
    http(node, "PUT /kv/k", b"v").assert_error(503, "refused", "unreachable");
    http(node, "GET /kv/k", b"").assert_error(503, "refused", "unreachable");
    assert_eq!(http(node, "GET /kv/k?consistency=one", b"").status, 404);
}

#[test]
fn batches_scans_lookups_and_updates_have_routes() {
    let cluster = Cluster::start(3);
    let call = |line: &str, body: &str| http(&cluster.nodes[1], line, body.as_bytes());
    let parsed =
        |response: Response| serde_json::from_slice::<serde_json::Value>(&response.body).unwrap();
    let rows = r#"{"rows": [{"sort": "a", "value": "1", "index": {"isin": "X/Y"}}, {"sort": "b", "value": "2"}, {"sort": "c", "delete": true}]}"#;
    assert_eq!(call("POST /batch/k", rows).status, 204);
    assert_eq!(call("PUT /kv/k?sort=d&ttl=1h&index=isin=X/Y&index=b=c", "4").status, 204);
    let page = parsed(call("GET /scan/k?reverse&limit=2", ""));
    assert_eq!([&page["rows"][0]["value"], &page["rows"][1]["sort"]], ["4", "b"]);
    let cursor = page["cursor"].as_str().unwrap();
    let page = parsed(call(&format!("GET /scan/k?reverse=true&cursor={cursor}"), ""));
    assert!(page["rows"][0]["sort"] == "a" && page["cursor"].is_null(), "{page}");
    assert_eq!(parsed(call("GET /lookup/isin/X%2FY", ""))["rows"].as_array().unwrap().len(), 2);
    let many = parsed(call(
        "POST /get",
        r#"{"keys": [{"key": "k", "sort": "c"}, {"key": "k", "sort": "b"}]}"#,
    ));
    assert!(many["rows"][0].is_null() && many["rows"][1]["value"] == "2");
    call(&format!("GET /scan/other?cursor={cursor}"), "").assert_error(
        400,
        "invalid",
        "another scan",
    );
    call("GET /scan/k?cursor=x", "").assert_error(400, "invalid", "not a cursor");
    call("POST /batch/k", r#"{"rows": [{"sort": "a", "vlaue": "1"}]}"#)
        .assert_error(400, "invalid", "vlaue");
    call("PUT /kv/k?ttl=0s", "").assert_error(400, "invalid", "zero");

    for rule in ["siblings", "counter", "set"] {
        crate::cli::text(&cluster, &format!("table create {rule} --conflicts {rule}"));
    }
    for line in [
        "PUT /kv/k?table=siblings",
        "POST /incr/k?table=counter&delta=-2",
        "POST /set/k?table=set&add=a&add=b&remove=c",
    ] {
        assert_eq!([call(line, "v").status, call(line, "v").status], [204; 2], "{line}");
    }
    assert_eq!(call("GET /kv/k?table=counter", "").body, b"-4");
    assert_eq!(call("GET /kv/k?table=set", "").body, br#"["a","b"]"#);
    let both = call("GET /kv/k?table=siblings", "");
    let context = both.head.lines().find_map(|line| line.strip_prefix("Ringkv-Context: ")).unwrap();
    assert_eq!(
        (both.status, call(&format!("PUT /kv/k?table=siblings&context={context}"), "one").status),
        (300, 204)
    );
    assert_eq!(call("GET /kv/k?table=siblings", "").body, b"one");
}

//! Mutated HTTP requests, sent to a live node.

use ringkv_env::{Core, Net, Socket};
use ringkv_sim_world::{SimEnv, mutate};
use ringkv_wire::{Conflicts, Cut, TableSpec};

use crate::fuzz::{REQUESTS_PER_KIND, assert_all_serve};
use crate::*;

const HEADERS: &str = "Host: localhost\r\nAuthorization: Bearer rkv_admin_00\r\n";
const ROWS: &str = r#"{"rows":[{"sort":"a","value":"v","index":{"name":["t",{"base64":"/w=="}]}},{"sort":"b","delete":true}]}"#;

fn request(method: &str, target: &[u8], body: &[u8]) -> Vec<u8> {
    let rest = format!(" HTTP/1.1\r\n{HEADERS}Content-Length: {}\r\n\r\n", body.len());
    [method.as_bytes(), b" ", target, rest.as_bytes(), body].concat()
}

/// The first digit of the status. A request that was cut short gets none.
async fn status_class(env: &SimEnv, node: &Node, request: &[u8]) -> Option<u8> {
    let socket = env.connect(node.machine().address(node.address().port() + 2)).await.unwrap();
    socket.send(|out| out.extend_from_slice(request));
    let (mut response, at) = (Vec::new(), "HTTP/1.1 ".len());
    while response.len() <= at {
        let received = env.before(env.now() + SECOND / 5, socket.receive(&mut response)).await;
        received?.ok().filter(|&bytes| bytes > 0)?;
    }
    Some(response[at] - b'0')
}

#[test]
fn no_mutated_http_request_stops_a_node() {
    scenario(2, async |bed| {
        let ([a, ..], client) = three_nodes(bed).await;
        let (env, random) = (bed.world.add_machine().core(), bed.world.random());
        for conflicts in [Conflicts::Counter, Conflicts::Set] {
            let spec = TableSpec { conflicts, ..TableSpec::new(conflicts.to_string()) };
            client.call(Request::CreateTable(&spec)).await.unwrap();
        }
        let cursor = Cut::after_key(row(&a, "fuzzed", b"").view().key());
        let scan = format!("/scan/fuzzed?to=z&reverse=false&limit=5&cursor={cursor}");
        let routes = [
            ("PUT", "/kv/fuzzed?sort=s&ttl=1h&index=name%3Dterm&consistency=all", "value"),
            ("GET", "/kv/fuzzed?sort=s&min-timestamp=1", ""),
            ("GET", scan.as_str(), ""),
            ("GET", "/lookup/name/term?limit=5", ""),
            ("POST", "/get", r#"{"keys":[{"key":"fuzzed","sort_base64":"cw=="}]}"#),
            ("POST", "/batch/fuzzed?ttl=1h", ROWS),
            ("POST", "/incr/fuzzed?table=counter&delta=-5", ""),
            ("POST", "/set/fuzzed?table=set&add=a+b&remove=%ff", ""),
            ("DELETE", "/kv/fuzzed?sort=gone", ""),
        ];
        let routes = routes.map(|(method, target, body)| (method, target, body.as_bytes()));
        for (method, target, body) in routes {
            let valid = request(method, target.as_bytes(), body);
            assert_eq!(status_class(&env, &a, &valid).await, Some(2), "{target}");
        }
        for (method, target, body) in routes {
            let mut refusals = 0;
            for _ in 0..REQUESTS_PER_KIND {
                let bytes = match random.within(0..=3) {
                    0 => mutate(&request(method, target.as_bytes(), body), random),
                    1 if !body.is_empty() => {
                        request(method, target.as_bytes(), &mutate(body, random))
                    }
                    _ => request(method, &mutate(target.as_bytes(), random), body),
                };
                refusals += usize::from(status_class(&env, &a, &bytes).await == Some(4));
            }
            assert!((1..REQUESTS_PER_KIND).contains(&refusals), "{refusals} refusals of {target}");
        }
        assert_all_serve(&client).await;
    });
}

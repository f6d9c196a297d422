//! TLS and credentials: each credential on each operation, through the CLI and through curl.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ringkv_client::blocking::Client;
use ringkv_client::core::Request;
use ringkv_client::limits::VALUE_BYTES_MAX;
use ringkv_client::{ConnectOptions, Credentials, ErrorKind, Level, TokenOptions, WriteOptions};

use crate::cli::{command, exits};
use crate::harness::{Cluster, Node, PATIENCE, eventually, fresh_address, temp_dir};

struct Secure {
    cluster: Cluster,
    ca: PathBuf,
    admin: String,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Need {
    Read,
    Write,
    Admin,
}

impl Secure {
    fn start(shards: &[u16]) -> Self {
        Self::of(Cluster::with_flags(shards, &["--secure"]))
    }

    fn of(cluster: Cluster) -> Self {
        let dir = &cluster.nodes[0].dir;
        let admin = fs::read_to_string(dir.join("admin.token")).unwrap().trim().into();
        Self { ca: dir.join("ca.pem"), admin, cluster }
    }

    fn command(&self, token: &str, line: &str) -> Command {
        let mut command = command(&self.cluster, line);
        command.env("RINGKV_TOKEN", token).env("RINGKV_CA_FILE", &self.ca);
        command
    }

    fn text(&self, line: &str) -> String {
        String::from_utf8(exits(0, &mut self.command(&self.admin, line)).0).unwrap().trim().into()
    }

    fn client(&self, token: &str) -> Client {
        let credentials = Credentials::new(token, &fs::read(&self.ca).unwrap()).unwrap();
        let options = ConnectOptions { credentials, datacenter: None };
        Client::with_options(&self.cluster.addresses(), options).unwrap().with_timeout(PATIENCE)
    }

    /// The status, or 0 if curl got none.
    fn curl(&self, ca: &Path, token: &str, request: &str) -> u16 {
        let mut words = request.splitn(3, ' ');
        let (method, path) = (words.next().unwrap(), words.next().unwrap());
        let mut curl = Command::new("curl");
        curl.args(["-qs", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}", "-X", method]);
        curl.arg("--cacert").arg(ca).args(["-H", &format!("Authorization: Bearer {token}")]);
        curl.args(words.flat_map(|body| ["--data-binary", body]));
        let output =
            curl.arg(format!("https://{}{path}", self.cluster.nodes[0].port_above(2))).output();
        String::from_utf8(output.unwrap().stdout).unwrap().parse().unwrap()
    }
}

const COMMANDS: [(&str, Need); 23] = [
    ("get k", Need::Read),
    ("mget k", Need::Read),
    ("scan k", Need::Read),
    ("lookup by x", Need::Read),
    ("export", Need::Read),
    ("put k v --index by=x", Need::Write),
    ("delete gone", Need::Write),
    ("incr k --table hits", Need::Write),
    ("set add k m --table tags", Need::Write),
    ("status", Need::Admin),
    ("top --interval 1ms", Need::Admin),
    ("slow", Need::Admin),
    ("flush", Need::Admin),
    ("compact", Need::Admin),
    ("repair", Need::Admin),
    ("repair --accept-loss", Need::Admin),
    ("table create brief", Need::Admin),
    ("table alter hits --consistency one", Need::Admin),
    ("table drop brief --yes", Need::Admin),
    ("move throttle 1MiB", Need::Admin),
    ("token create", Need::Admin),
    ("token list", Need::Admin),
    ("token revoke SPARE", Need::Admin),
];

const REQUESTS: [(&str, Need); 10] = [
    ("GET /kv/k", Need::Read),
    ("GET /scan/k", Need::Read),
    ("GET /lookup/by/x", Need::Read),
    (r#"POST /get {"keys":[{"key":"k"}]}"#, Need::Read),
    ("GET /kv/k?replica=NODE", Need::Read),
    ("PUT /kv/k v", Need::Write),
    ("DELETE /kv/gone", Need::Write),
    (r#"POST /batch/b {"rows":[{"sort":"s","value":"v"}]}"#, Need::Write),
    ("POST /incr/k?table=hits", Need::Write),
    ("POST /set/k?add=m&table=tags", Need::Write),
];

#[test]
fn each_credential_allows_what_it_should_and_nothing_else() {
    let (secure, foreign) = (Secure::start(&[2]), Secure::start(&[1]));
    for line in [
        "table create hits --conflicts counter",
        "table create tags --conflicts set",
        "table create own",
        "put k v",
    ] {
        secure.text(line);
    }
    let [writer, reader, narrow, revoked, spare] = ["", " --read-only", " --table own", "", ""]
        .map(|flags| secure.text(&format!("token create{flags}")));
    let id = |token: &str| token.split('_').nth(1).unwrap().to_owned();
    secure.text(&format!("token revoke {}", id(&revoked)));
    let promoted = writer.replace(&id(&writer), "admin");
    let borrowed = reader.replace(&id(&reader), &id(&writer));

    // The most that each allows here, and HTTP's status for more.
    let credentials = [
        ("", None, 401),
        (&foreign.admin, None, 401),
        (&promoted, None, 401),
        (&borrowed, None, 401),
        (&revoked, None, 401),
        (&narrow, None, 403),
        (&reader, Some(Need::Read), 403),
        (&writer, Some(Need::Write), 403),
        (&secure.admin, Some(Need::Admin), 0),
    ];
    let (secure, spare, address) = (&secure, &id(&spare), &secure.cluster.addresses());
    let try_all = |(token, most, refusal): (&str, Option<Need>, u16)| {
        for (line, need) in COMMANDS {
            let output = secure.command(token, &line.replace("SPARE", spare)).output().unwrap();
            let said = String::from_utf8(output.stderr).unwrap();
            let is_allowed = Some(need) <= most;
            assert_eq!(
                output.status.code(),
                Some(if is_allowed { 0 } else { 3 }),
                "{token} {line}: {said}"
            );
            assert!(
                is_allowed || said.contains("token") && !said.contains("rkv_"),
                "{line}: {said}"
            );
        }
        for (request, need) in REQUESTS {
            let status = secure.curl(&secure.ca, token, &request.replace("NODE", address));
            let is_right = if Some(need) <= most { status / 100 == 2 } else { status == refusal };
            assert!(is_right, "{token} {request}: {status}");
        }
        let statuses = ["GET /health", "GET /ready", "GET /metrics", "GET /nothing"]
            .map(|request| secure.curl(&secure.ca, token, request));
        assert_eq!(
            statuses,
            if refusal == 401 { [200, 200, 401, 401] } else { [200, 200, 200, 404] }
        );
    };
    std::thread::scope(|scope| credentials.map(|row| _ = scope.spawn(move || try_all(row))));

    exits(0, &mut secure.command(&narrow, "put k v --table own"));
    secure.text("table drop own --yes");
    secure.text("table create own");
    exits(3, &mut secure.command(&narrow, "get k --table own"));
    let on_peer_port = format!("get k --addr {}", secure.cluster.nodes[0].port_above(1));
    assert!(exits(3, &mut secure.command(&secure.admin, &on_peer_port)).1.contains("peer port"));
}

#[test]
fn a_revoked_token_stops_working_on_open_connections_and_stays_so() {
    let mut secure = Secure::start(&[1, 2, 1]);
    let admin = secure.client(&secure.admin);
    let (id, token) = admin.create_token(TokenOptions::default()).unwrap();
    let (client, value) = (secure.client(token.reveal()), vec![7; VALUE_BYTES_MAX]);
    let all = WriteOptions { level: Some(Level::All), ..Default::default() };
    client.put_with("k", &value, all).unwrap();
    assert!(client.get("k").unwrap().unwrap().value == value);

    let row = client.get("k").unwrap().unwrap().row().clone();
    let restore = client.run_all(&[Request::Restore { table: "default", row: &row }]).remove(0);
    assert!(restore.unwrap_err().to_string().contains("admin token"));

    admin.revoke_token(id).unwrap();
    let refusal = client.put("k", "late").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Refused, "{refusal}");
    assert!(refusal.to_string().contains("revoked"), "{refusal}");

    for node in &mut secure.cluster.nodes {
        node.kill();
        node.flags.clear();
        node.start();
        let log = fs::read_to_string(node.dir.with_extension("log")).unwrap();
        assert!(!log.contains("rkv_"), "{log}");
        assert_eq!(
            fs::metadata(node.dir.join("admin.token")).unwrap().permissions().mode() & 0o77,
            0
        );
    }
    assert!(client.get("k").unwrap_err().to_string().contains("revoked"));
    assert!(eventually("a read is served", || admin.get("k").ok()).unwrap().value == value);
}

/// Forwards connections, and keeps all that crosses.
fn tap(from: SocketAddr, to: SocketAddr, heard: &Arc<Mutex<Vec<u8>>>) {
    let (listener, heard) = (TcpListener::bind(from).unwrap(), heard.clone());
    std::thread::spawn(move || {
        for (near, far) in
            listener.incoming().filter_map(|near| near.ok().zip(TcpStream::connect(to).ok()))
        {
            for (mut source, mut sink) in
                [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
            {
                let (heard, mut bytes) = (heard.clone(), [0; 4096]);
                std::thread::spawn(move || {
                    while let Ok(length @ 1..) = source.read(&mut bytes) {
                        heard.lock().unwrap().extend(&bytes[..length]);
                        _ = sink.write_all(&bytes[..length]);
                    }
                });
            }
        }
    });
}

#[test]
fn no_key_value_or_token_can_be_read_on_the_wire() {
    // The plaintext run proves that the taps would hear them.
    for (flag, is_heard) in [("--insecure-plaintext", true), ("--secure", false)] {
        let (by_clients, by_peers) = Default::default();
        let mut nodes = [Node::new(), Node::new()];
        let fronts = nodes.each_mut().map(|node| {
            let (front, back) = (fresh_address(), fresh_address());
            tap(front, node.address, &by_clients);
            tap(back, node.port_above(1), &by_peers);
            node.flags = vec![
                flag.into(),
                format!("--advertise={front}"),
                format!("--peer-advertise={back}"),
            ];
            front
        });
        let [mut first, mut second] = nodes;
        first.start();
        second.try_join(&first).unwrap();
        let secure = Secure::of(Cluster { nodes: vec![first, second] });
        let mut put = secure
            .command(&secure.admin, &format!("put hidden-key hidden-value --addr {}", fronts[0]));
        if is_heard {
            put.env_remove("RINGKV_CA_FILE");
        }
        exits(0, &mut put);
        for heard in [by_clients, by_peers] {
            let heard = String::from_utf8_lossy(&heard.lock().unwrap()).into_owned();
            assert!(!heard.is_empty() && !heard.contains("rkv_"));
            assert_eq!(
                ["hidden-key", "hidden-value"].map(|word| heard.contains(word)),
                [is_heard; 2]
            );
        }
    }
}

#[test]
fn a_mismatch_of_security_is_named() {
    let (secure, foreign, open) = (Secure::start(&[1]), Secure::start(&[1]), Cluster::start(1));
    let said = |command: &mut Command| exits(3, command).1;
    assert!(said(&mut command(&secure.cluster, "status")).contains("--ca-file"));
    assert!(
        said(command(&open, "status").env("RINGKV_CA_FILE", &secure.ca)).contains("not use TLS")
    );
    assert!(
        said(secure.command(&secure.admin, "status").arg("--ca-file").arg(&foreign.ca))
            .contains("ca.pem of its")
    );
    let misplaced =
        exits(2, &mut secure.command("", &format!("status --token-file {}", secure.admin))).1;
    assert!(!misplaced.contains("rkv_"), "{misplaced}");

    let (member, mut node) = (&secure.cluster.nodes[0], Node::new());
    assert!(node.try_join(member).unwrap_err().contains("--secure"));
    node.flags.push("--secure".into());
    assert!(node.try_join(&open.nodes[0]).unwrap_err().contains("not use TLS"));
    let mut wrong = node.command();
    wrong
        .arg(format!("--join={}", member.address))
        .arg("--secret-file")
        .arg(foreign.ca.with_file_name("cluster.secret"));
    assert!(node.try_start(&mut wrong).unwrap_err().contains("secrets differ"));
    exits(0, node.join_command(member).arg("--dry-run"));
    let path = member.dir.join("cluster.secret");
    let secret = fs::read_to_string(&path).unwrap();
    for slip in [format!("--secret-file={}", secret.trim()), format!("--config={}", path.display())]
    {
        let said = exits(1, node.command().args([slip, format!("--join={}", member.address)])).1;
        assert!(!said.contains(secret.trim()), "{said}");
    }
}

#[test]
fn strangers_that_say_nothing_are_dropped_and_keep_nobody_out() {
    let secure = Secure::start(&[1]);
    let connect =
        |offset: u16| TcpStream::connect(secure.cluster.nodes[0].port_above(offset % 3)).unwrap();
    let silent = Vec::from_iter((0..90).map(connect));
    let mut plain = connect(2);
    plain.write_all(b"GET /kv/k HTTP/1.1\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(plain).unwrap().contains("use https"));
    assert_eq!(secure.curl(&secure.ca, &secure.admin, "PUT /kv/k v"), 204);
    assert_eq!(secure.text("get k"), "v");
    for mut stream in silent {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

/// Writes a new CA, and a certificate of it for `name` with its key.
fn issue(dir: &Path, name: &str) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "an operator's CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &ca).unwrap();
    for (file, pem) in [("ca", ca.pem()), ("key", key.serialize_pem()), ("cert", certificate.pem())]
    {
        fs::write(dir.join(file), pem).unwrap();
    }
}

#[test]
fn an_operators_certificate_is_checked_shown_and_reloaded() {
    let (files, mut node) = (temp_dir(), Node::new());
    let (dir, ip) = (files.path(), node.address.ip().to_string());
    node.flags = ["cert", "key", "ca"]
        .map(|file| format!("--tls-{file}={}", dir.join(file).display()))
        .into();
    issue(dir, "elsewhere.invalid");
    assert!(node.try_start(&mut node.command()).unwrap_err().contains("would refuse it"));
    issue(dir, &ip);
    node.start();
    let (secure, ca, old) =
        (Secure::of(Cluster { nodes: vec![node] }), dir.join("ca"), dir.join("old"));
    assert_eq!(secure.curl(&ca, &secure.admin, "PUT /kv/k v"), 204);
    assert_eq!(exits(0, secure.command(&secure.admin, "get k --ca-file").arg(&ca)).0, b"v");
    assert_eq!(secure.text("get k"), "v");

    fs::copy(&ca, &old).unwrap();
    fs::write(dir.join("key"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    let log = secure.cluster.nodes[0].dir.with_extension("log");
    eventually("it warns", || {
        fs::read_to_string(&log).unwrap().contains("does not fit").then_some(())
    });
    assert_eq!(secure.curl(&old, "", "GET /health"), 200);
    issue(dir, &ip);
    eventually("it reloads", || (secure.curl(&ca, "", "GET /health") == 200).then_some(()));
    assert_eq!(secure.curl(&old, "", "GET /health"), 0);
}

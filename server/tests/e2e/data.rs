//! Partitions, indexes, siblings, counters and sets from the command line, and the examples.

#[expect(dead_code, reason = "its main is not called")]
#[path = "../../../client/examples/cart.rs"]
mod cart;
#[expect(dead_code, reason = "its main is not called")]
#[path = "../../../client/examples/ledger.rs"]
mod ledger;

use std::fs::File;

use serde_json::json;

use crate::cli::{command, exits, fails, json, text};
use crate::harness::{Cluster, eventually, temp_dir};

#[test]
fn the_examples_run_and_run_again() {
    let cluster = Cluster::with_shards(&[1, 2, 1]);
    for _ in 0..2 {
        let mut out = Vec::new();
        ledger::run(&cluster.addresses(), &mut out).unwrap();
        cart::run(&cluster.addresses(), &mut out).unwrap();
        let expected = "\
Statement of customer 3 for days 10 and 11, newest first:
  day 11  txn 3023  fee         0.03  SETTLED
  day 11  txn 3022  purchase  500.00  SETTLED
  day 10  txn 3021  fee         0.03  SETTLED
  day 10  txn 3020  purchase  500.00  SETTLED
50 purchases of XX0000000010
2 siblings after two concurrent changes
1 after the next change, holding bread and milk
";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}

#[test]
fn rows_are_batched_scanned_looked_up_and_expire() {
    let (cluster, dir) = (Cluster::start(3), temp_dir());
    let rows = r#"{"sort": "a", "value": "1\u001b", "index": {"isin": ["X", "Y"]}}
        {"sort": "b", "value": "2"} {"sort": "c", "value": "3"} {"sort": "b", "delete": true}"#;
    std::fs::write(dir.path().join("rows"), rows).unwrap();
    exits(0, command(&cluster, "batch k").stdin(File::open(dir.path().join("rows")).unwrap()));
    text(&cluster, "put k 4 --sort d --index isin=X --index note=a=b");
    assert_eq!(text(&cluster, "scan k"), "a\t1\\u{1b}\nc\t3\nd\t4\n");
    assert_eq!(text(&cluster, "scan k --from b --to d --reverse"), "c\t3\n");
    assert_eq!(
        json(&cluster, "scan k --reverse --limit 1")["index"],
        json!({ "isin": "X", "note": "a=b" })
    );
    assert_eq!(text(&cluster, "scan k --from z --to a") + &text(&cluster, "lookup isin Z"), "");
    fails(&cluster, "scan k --reverse --from z --to a", 0, "--from is above --to");
    fails(&cluster, "get k", 1, "rows with sort keys");
    fails(&cluster, "delete k", 0, "rows with sort keys");
    assert_eq!(text(&cluster, "lookup isin X").lines().count(), 2);
    assert_eq!(text(&cluster, "lookup note a=b"), "k\td\t4\n");

    text(&cluster, "put lasting v --ttl 1h");
    text(&cluster, "put brief v --ttl 50ms");
    eventually("it expires", || {
        (command(&cluster, "get brief").output().unwrap().status.code() == Some(1)).then_some(())
    });
    assert_eq!(exits(1, &mut command(&cluster, "mget brief lasting")).0, b"lasting\tv\n");
    for (line, reason) in [
        ("put k v --ttl 0s", "above zero"),
        ("put k v --index isin", "NAME=TERM"),
        ("put k v --index =X", "needs a name"),
        ("batch k", "empty"),
        ("incr k", "lww table"),
        ("put k v --context c", "no context"),
    ] {
        fails(&cluster, line, 2, reason);
    }
}

#[test]
fn siblings_counters_and_sets_each_take_their_own_operations() {
    let cluster = Cluster::start(3);
    for rule in ["siblings", "counter", "set"] {
        text(&cluster, &format!("table create {rule} --conflicts {rule}"));
    }
    text(&cluster, "put k a --table siblings");
    text(&cluster, "put k a --table siblings");
    let row = json(&cluster, "get k --table siblings");
    assert_eq!(row["siblings"], json!([{ "value": "a" }, { "value": "a" }]));
    text(
        &cluster,
        &format!("put k b --table siblings --context {}", row["context"].as_str().unwrap()),
    );
    assert_eq!(text(&cluster, "get k --table siblings"), "b");

    for line in ["incr k 9223372036854775807", "incr k 9223372036854775807", "incr k -20", "incr k"]
    {
        text(&cluster, &format!("{line} --table counter"));
    }
    assert_eq!(text(&cluster, "get k --table counter"), "18446744073709551595");
    text(&cluster, "delete k --table counter");
    fails(&cluster, "get k --table counter", 1, "not found");
    text(&cluster, "incr k 0 --table counter");
    assert_eq!(text(&cluster, "get k --table counter"), "0");

    text(&cluster, "set add k c a b a --table set");
    text(&cluster, "set remove k b z --table set");
    assert_eq!(text(&cluster, "get k --table set"), r#"["a","c"]"#);
    for (line, reason) in [
        ("put k v --table counter", "takes incr"),
        ("incr k --table set", "takes set add"),
        ("put k v --table siblings --index a=b", "only lww"),
        ("put k v --table siblings --timestamp 5", "neither timestamps"),
        ("lookup a b --table set", "only lww"),
    ] {
        fails(&cluster, line, 2, reason);
    }
    let options = ringkv_client::WriteOptions { table: "siblings", ..Default::default() };
    let put = || cluster.client().put_with("large", vec![0; 3 << 19], options);
    assert!(put().is_ok() && put().unwrap_err().to_string().contains("2 MiB"));
}

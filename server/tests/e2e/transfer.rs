//! `import` and `export`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::cli::{command, exits, fails, json, text};
use crate::harness::{Cluster, Process, eventually, temp_dir};

const COLUMNS: &str = "--key customer --sort time:time,id:int --index isin";

/// Gives the counts, and what it said besides.
fn import(
    cluster: &Cluster,
    file: &Path,
    bytes: impl AsRef<[u8]>,
    flags: &str,
    status: i32,
) -> (Value, String) {
    std::fs::write(file, bytes).unwrap();
    let (stdout, stderr) =
        exits(status, command(cluster, &format!("import --json {flags}")).arg(file));
    (serde_json::from_slice(&stdout).unwrap_or_default(), stderr)
}

/// Sorted, and without what an import does not keep.
fn exported(cluster: &Cluster, table: &str) -> Vec<String> {
    let lasting = |line: &str| {
        let mut row: Value = serde_json::from_str(line).unwrap();
        row.as_object_mut().unwrap().retain(|name, _| name != "timestamp" && name != "context");
        row["siblings"]
            .as_array_mut()
            .into_iter()
            .for_each(|siblings| siblings.sort_by_key(Value::to_string));
        row.to_string()
    };
    let mut rows: Vec<_> =
        text(cluster, &format!("export --table {table}")).lines().map(lasting).collect();
    rows.sort();
    rows
}

#[test]
fn a_file_as_people_save_it_gives_the_rows_of_the_clean_one() {
    let (cluster, dir) = (Cluster::start(1), temp_dir());
    let clean = "customer,time,id,isin,note\nc1,2026-04-01,10,X,\"é \"\"x\"\"\"\nc1,2026-04-01,9,,\nc2,2026-03-31,-1,X,z\n";
    let utf16 = [0xfeff]
        .into_iter()
        .chain(clean.replace(',', "\t").encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    let files: [Vec<u8>; 7] = [
        clean.into(),
        utf16,
        format!(
            "\u{feff}sep=;\r\nLedger, April\r\n\r\n{};;;;\r\n",
            clean.replace(',', ";").replace('\n', "\r\n\r\n")
        )
        .into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', ",,\n").trim_end().into(),
        clean.replace(",t", ", t").replace(",2", ", 2").into(),
        clean.repeat(2).into(),
    ];
    let mut first = None;
    for (number, bytes) in files.iter().enumerate() {
        text(&cluster, &format!("table create t{number}"));
        let flags =
            format!("--table t{number} --key CUSTOMER --sort Time:time,id:int --index isin");
        assert_eq!(
            import(&cluster, &dir.path().join("f"), bytes, &flags, 0).0["stored"],
            3,
            "{number}"
        );
        let rows = exported(&cluster, &format!("t{number}"));
        assert_eq!(&rows, first.get_or_insert(rows.clone()), "{number}");
    }
    let row = json(&cluster, "scan c1 --table t0 --from 2026-04-01 --reverse --limit 1");
    assert_eq!(row["sort"], "2026-04-01T00:00:00Z.000000000|00000000000000000010");
    assert_eq!(
        row["value"],
        r#"{"customer":"c1","time":"2026-04-01","id":"10","isin":"X","note":"é \"x\""}"#
    );
    assert_eq!(text(&cluster, "lookup isin X --table t0").lines().count(), 2);
}

#[test]
fn bad_rows_are_set_aside_with_their_lines_and_the_counts_add_up() {
    let (cluster, dir) = (Cluster::start(1), temp_dir());
    let file = dir.path().join("f.csv");
    let rows: [&[u8]; 10] = [
        b"customer,time,id,isin",
        b"c,2026-04-01,1,\"two\r\nlines\"",
        b"",
        b",2026-04-01,2,X",
        b"c,01/04/2026,3,X",
        b"c,2026-04-01,1.5,X",
        b"c,2026-04-01",
        b"c,2026-04-01,4,\xe9",
        b"c,2026-04-01,1,last",
        b"c,2026-04-01,5,\"open",
    ];
    let (counts, _) = import(&cluster, &file, rows.join(&b"\r\n"[..]), COLUMNS, 2);
    assert_eq!(counts, json!({ "read": 8, "stored": 1, "rejected": 6, "repeated": 1 }));
    assert_eq!(json(&cluster, "scan c")["index"]["isin"], "last");
    let rejects = std::fs::read_to_string(dir.path().join("f.csv.rejected.jsonl")).unwrap();
    let reasons = [
        (5, "empty"),
        (6, "--date-order"),
        (7, "whole number"),
        (8, "2 fields"),
        (9, "UTF-8"),
        (11, "quote"),
    ];
    for (reject, (line, reason)) in rejects.lines().zip(reasons) {
        assert!(
            reject.starts_with(&format!("{{\"line\":{line},")) && reject.contains(reason),
            "{reject}"
        );
    }
    for (bytes, flags, reason) in [
        ("a,b\n1,2", COLUMNS, "no column \"customer\""),
        ("a,a\n1,2", "--key a", "two columns"),
        ("April;;\nId;Sum;\n1;2;", "--key customer", "seems to be [\"Id\", \"Sum\""),
        ("PK\x03\x04", "--key a", "workbook"),
        ("a,b", "--rate 5", "--key"),
        ("[{}]", "--key a", "JSON Lines"),
    ] {
        let (_, said) = import(&cluster, &file, bytes, flags, 2);
        assert!(said.contains(reason), "{said}");
    }
    let flags = "--key k --encoding windows-1252";
    let (_, said) = import(&cluster, &file, b"k,v\nM\xfcller,1\nM\xfcller,\x80\nC7 ,3", flags, 0);
    assert!(said.contains("\"C7 \" have spaces") && said.contains("give --sort"), "{said}");
    assert_eq!(text(&cluster, "get Müller"), r#"{"k":"Müller","v":"€"}"#);
    let lines = "{\"Customer\": 12345678901234567890123, \"time\": \"2026-04-01\", \"id\": 1, \"nav\": 1.10}\n{\"id\": 2}";
    assert_eq!(import(&cluster, &file, lines, COLUMNS, 2).0["stored"], 1);
    assert!(text(&cluster, "scan 12345678901234567890123").contains("\"nav\": 1.10}"));
}

#[test]
fn export_import_and_export_give_the_same_rows_in_every_kind_of_table() {
    let (cluster, dir) = (Cluster::with_shards(&[1, 2, 3, 1]), temp_dir());
    let kinds = [
        ("lww", &["put K v --sort s --ttl 1h --index a=b --index a=c", "put K w"][..]),
        ("siblings", &["put K v --ttl 1h", "put K w"]),
        ("counter", &["incr K -7"]),
        ("set", &["set add K a b"]),
    ];
    for (rule, lines) in kinds {
        for table in [rule, &format!("{rule}2")] {
            text(&cluster, &format!("table create {table} --conflicts {rule}"));
        }
        for (line, key) in lines.iter().flat_map(|line| (0..5).map(move |key| (line, key))) {
            text(&cluster, &format!("{} --table {rule}", line.replace('K', &key.to_string())));
        }
        let options = ringkv_client::WriteOptions {
            table: "lww",
            sort: b"\xfe",
            index: &[("i", b"\xfd")],
            ..Default::default()
        };
        cluster.client().put_with(b"\xff", vec![0xfc; 9000], options).unwrap();
        let (rows, export) =
            (exported(&cluster, rule), text(&cluster, &format!("export --table {rule}")));
        assert_eq!(rows.len(), if rule == "lww" { 11 } else { 5 });
        for _twice in 0..2 {
            import(&cluster, &dir.path().join("f"), &export, &format!("--table {rule}2"), 0);
            assert_eq!(exported(&cluster, &format!("{rule}2")), rows);
        }
    }
}

#[test]
fn an_import_and_an_export_that_are_killed_resume_with_the_right_counts() {
    let (cluster, dir) = (Cluster::start(1), temp_dir());
    let run = |line: &str| {
        let mut command = command(&cluster, &format!("{line} --checkpoint c"));
        command.current_dir(dir.path());
        command
    };
    let interrupt = |line: &str| {
        let _process =
            Process(run(&format!("{line} --rate 20")).stderr(Stdio::null()).spawn().unwrap());
        eventually("it has begun", || dir.path().join("c").exists().then_some(()));
    };
    let rows = String::from_iter((0..9000).map(|row| format!("{},{row}\n", row % 7000)));
    std::fs::write(dir.path().join("f"), format!("k,v\n,bad\n{rows}")).unwrap();
    interrupt("import f --key k");
    assert!(exits(2, &mut run("import f --key v")).1.contains("not a checkpoint of"));
    let (counts, _) = exits(2, &mut run("import f --key k"));
    assert_eq!(counts, b"read 9001 rows: stored 7000, rejected 1, repeated keys 2000\n");
    assert_eq!(text(&cluster, "get 5"), r#"{"k":"5","v":"7005"}"#);

    let out = dir.path().join("out");
    std::fs::write(&out, "an earlier export").unwrap();
    std::fs::set_permissions(&out, PermissionsExt::from_mode(0o600)).unwrap();
    interrupt("export --output out");
    assert_eq!(std::fs::read_to_string(&out).unwrap(), "an earlier export");
    exits(0, &mut run("export --output out"));
    assert_eq!(out.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!dir.path().join("out.partial").exists());
    let out = std::fs::read_to_string(out).unwrap();
    assert_eq!(
        (out.lines().count(), std::collections::BTreeSet::from_iter(out.lines()).len()),
        (7000, 7000)
    );
    fails(&cluster, "export --checkpoint c", 2, "--output");

    std::os::unix::fs::symlink("far", dir.path().join("link")).unwrap();
    exits(0, &mut run("export --output link"));
    assert!(dir.path().join("link").is_symlink());
    std::fs::set_permissions(dir.path().join("far"), PermissionsExt::from_mode(0o400)).unwrap();
    assert!(exits(2, &mut run("export --output link")).1.contains("read-only"));
}

#[test]
fn an_import_that_goes_wrong_destroys_nothing() {
    let (cluster, dir) = (Cluster::start(1), temp_dir());
    let file = dir.path().join("f");
    text(&cluster, "table create hits --conflicts counter");
    text(&cluster, "incr k 5 --table hits");
    let (_, said) = import(&cluster, &file, "id,a\nk,1", "--table hits --key id --index a", 2);
    assert!(said.contains("only lww"), "{said}");
    let expiring = r#"{"key":"k","value":"7","expiry":4000000000000000}"#;
    assert_eq!(import(&cluster, &file, expiring, "--table hits", 2).0["rejected"], 1);
    assert_eq!(text(&cluster, "get k --table hits"), "5");
    import(&cluster, &file, r#"{"key":"k","value":"18446744073709551614"}"#, "--table hits", 0);
    assert_eq!(text(&cluster, "get k --table hits"), "18446744073709551614");
    assert!(!dir.path().join("f.rejected.jsonl").exists());

    let stray = "id,note\n1,\"6 inch\n2,ok\n3,\"fine\"\n4,\"a \"\"b\"\", c\"\n";
    let (counts, said) = import(&cluster, &file, stray, "--key id", 2);
    assert!(counts["stored"] == 1 && said.contains("line 2 is rejected: text follows"), "{said}");
    import(&cluster, &file, stray, &format!("--key id --rejects {}", file.display()), 2);
    assert_eq!(std::fs::read_to_string(&file).unwrap(), stray);
}

#[test]
fn a_scan_between_two_times_includes_the_first_and_excludes_the_second() {
    let (cluster, dir) = (Cluster::start(1), temp_dir());
    let rows = "k,t\nc,2026-04-01 09:29:59.9\nc,2026-04-01 09:30\nc,2026-04-01 10:00";
    import(&cluster, &dir.path().join("f"), rows, "--key k --sort t:time", 0);
    for end in ["", "Z", ".000Z"] {
        let scan = format!("scan c --from 2026-04-01T09:30:00{end} --to 2026-04-01T10:00:00{end}");
        assert_eq!(json(&cluster, &scan)["sort"], "2026-04-01T09:30:00Z.000000000");
    }
}

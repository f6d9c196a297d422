//! The binary against mock servers of each protocol, sound and with planted faults.

mod mock;
mod reports;

use std::process::{Command, Output};

use serde_json::Value;

use crate::mock::{Fault, Mock, Protocol};

fn on_each_protocol(fault: Fault, test: impl Fn(&Mock)) {
    for protocol in [Protocol::Ringkv, Protocol::Http, Protocol::Redis] {
        test(&Mock::start(protocol, fault));
    }
}

fn loadgen(mock: &Mock, flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringkv-loadgen"));
    command.args(["--target", &mock.target]).args(flags.split(' ')).output().unwrap()
}

#[track_caller]
fn report(mock: &Mock, status: i32, flags: &str) -> Value {
    let output = loadgen(mock, &format!("--json {flags}"));
    assert_eq!(output.status.code(), Some(status), "{}: {output:?}", mock.target);
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn complaint(mock: &Mock, status: i32, flags: &str) -> String {
    let output = loadgen(mock, flags);
    assert_eq!(output.status.code(), Some(status), "{}: {output:?}", mock.target);
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn counts<const N: usize>(report: &Value, names: [&str; N]) -> [u64; N] {
    names.map(|name| report[name].as_u64().unwrap())
}

const TROUBLES: [&str; 4] = ["errors", "wrong_values", "stale_reads", "misses"];

#[test]
fn a_sound_server_is_never_accused_however_writes_overlap() {
    on_each_protocol(Fault::None, |mock| {
        let flags = "--keys 5 --reads 0.5 --connections 8 --distribution zipf --preload --verify";
        let report = report(mock, 0, &format!("{flags} --value-size 100 --duration 500ms"));
        assert_eq!(counts(&report, TROUBLES), [0; 4], "{report}");
        assert_eq!(report["lost_writes"], 0);
        assert!(counts(&report, ["reads", "writes"]).iter().all(|&count| count > 0));
        assert_eq!(mock.store.lock().unwrap().connections, 8);
    });
}

#[test]
fn a_later_run_checks_the_largest_values_whatever_its_own_options() {
    on_each_protocol(Fault::None, |mock| {
        report(mock, 0, "--keys 9 --value-size 4MiB --preload --duration 0s");
        let later = "--keys 10 --value-size 16 --seed 5 --verify --duration 0s";
        assert_eq!(counts(&report(mock, 0, later)["verify"], TROUBLES), [0, 0, 0, 1]);
        mock.store.lock().unwrap().fault = Fault::FlipsBits;
        assert_ne!(report(mock, 1, later)["wrong_values"], 0);
    });
}

#[test]
fn an_open_loop_makes_as_many_requests_as_its_rate_says() {
    on_each_protocol(Fault::None, |mock| {
        let flags = "--keys 9 --preload --reads 1 --absent --rate 500 --duration 1s";
        let report = report(mock, 0, flags);
        assert_eq!(counts(&report, ["ops", "misses", "errors", "stale_reads"]), [500, 500, 0, 0]);
        assert_eq!(report["ops_each_second"].as_array().unwrap().len(), 1);
    });
}

#[test]
fn every_planted_wrong_value_is_counted() {
    on_each_protocol(Fault::FlipsBits, |mock| {
        let report = report(mock, 1, "--keys 50 --preload --verify --duration 200ms");
        assert_eq!(report["wrong_values"], mock.store.lock().unwrap().planted);
    });
}

#[test]
fn every_planted_stale_read_is_counted() {
    on_each_protocol(Fault::LagsBehind, |mock| {
        let flags = "--keys 1 --reads 0.5 --connections 1 --pipeline 1 --preload --duration 500ms";
        let (report, planted) = (report(mock, 0, flags), mock.store.lock().unwrap().planted);
        assert_ne!(planted, 0);
        assert_eq!(counts(&report, TROUBLES), [0, 0, planted, 0]);
    });
}

#[test]
fn a_dropped_write_is_lost_whether_it_leaves_nothing_or_an_older_value() {
    on_each_protocol(Fault::None, |mock| {
        report(mock, 0, "--keys 20 --preload --duration 0s");
        mock.store.lock().unwrap().fault = Fault::DropsWrites;
        let report = report(mock, 1, "--keys 50 --preload --verify --duration 0s");
        assert_eq!(report["lost_writes"], 5);
        assert_eq!(counts(&report["verify"], TROUBLES), [0, 0, 5, 3]);
    });
}

#[test]
fn a_refused_write_that_is_read_back_is_a_wrong_value() {
    on_each_protocol(Fault::LiesAboutRefusals, |mock| {
        let report = report(mock, 1, "--keys 1 --reads 0 --rate 1000 --duration 10ms --verify");
        assert_eq!(counts(&report, ["errors", "refused_writes", "wrong_values"]), [10, 10, 1]);
        assert!(report["first_errors"][0].as_str().unwrap().contains(r"\u{1b}[2Jno"), "{report}");
    });
}

#[test]
fn one_waitaof_follows_each_batch_of_writes_and_none_follows_reads() {
    let mock = Mock::start(Protocol::Redis, Fault::None);
    let flags = "--wait-aof 2 --connections 1 --pipeline 8 --value-size 16 --keys 24";
    let report = report(&mock, 0, &format!("{flags} --preload --verify --duration 0s"));
    assert_eq!(counts(&report["preload"], ["writes", "errors"]), [24, 0]);
    assert_eq!(mock.store.lock().unwrap().barriers, vec![(8, "WAITAOF 1 2 0".to_owned()); 3]);
}

#[test]
fn a_write_whose_waitaof_fails_or_is_never_answered_is_unknown() {
    // The probe, the SET and the WAIT are answered before the freeze.
    for fault in [Fault::CannotSync, Fault::FreezesAt(4)] {
        let flags =
            "--wait-aof 1 --connections 1 --reads 0 --rate 1 --duration 1ms --timeout 500ms";
        let report = report(&Mock::start(Protocol::Redis, fault), 0, flags);
        assert_eq!(counts(&report, ["writes", "errors", "unknown_writes"]), [0, 1, 1]);
    }
}

#[test]
fn a_server_that_dies_or_freezes_ends_the_run_with_errors_and_keys_unverified() {
    for fault in [Fault::DiesAt(10), Fault::FreezesAt(10)] {
        for pace in ["--pipeline 64", "--rate 2000"] {
            on_each_protocol(fault, |mock| {
                let flags = "--keys 20 --reads 0.5 --connections 1 --timeout 500ms --verify";
                let report = report(mock, 3, &format!("{flags} {pace} --duration 200ms"));
                let [errors, reads, refused, unknown] =
                    counts(&report, ["errors", "read_errors", "refused_writes", "unknown_writes"]);
                assert!(reads > 0 && errors == reads + refused + unknown, "{report}");
                assert_eq!(report["verify"]["keys_left"], 20);
                assert_eq!(report["lost_writes"], 0);
            });
        }
    }
}

#[test]
fn a_target_that_is_dead_or_dies_in_the_preload_is_named() {
    on_each_protocol(Fault::DiesAt(0), |mock| {
        let message = complaint(mock, 3, "--timeout 500ms");
        assert!(message.contains(mock.target.split_once("://").unwrap().1), "{message}");
    });
    on_each_protocol(Fault::DiesAt(100), |mock| {
        let message = complaint(mock, 3, "--preload --timeout 500ms");
        assert!(message.contains("the preload stopped making progress"), "{message}");
    });
}

#[test]
fn bad_options_are_refused_with_the_fix_before_anything_is_sent() {
    let mock = Mock::start(Protocol::Redis, Fault::None);
    for (flags, advice) in [
        ("--value-size 15", "use 16 bytes"),
        ("--value-size 5MiB", "to 4MiB"),
        ("--reads NaN", "from 0 to 1"),
        ("--keys 0", "1..="),
        ("--value-size 4MiB --pipeline 999", "lower one of them"),
        ("--rate 5000,0", "a share of the peak"),
        ("--rate NaN%", "a share of the peak"),
        ("--report /dev/null/report", "cannot create"),
        ("--report /dev/null/report --duration 0s", "above zero"),
        ("--consistency all", "leave it out"),
    ] {
        let message = complaint(&mock, 2, flags);
        assert!(message.contains(advice), "{message}");
    }
    assert_eq!(mock.store.lock().unwrap().connections, 0);
}

//! What `--report` and `compare` write.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use roxmltree::Document;
use serde_json::Value;

use crate::mock::{Fault, Mock, Protocol};

const PLOTS: [&str; 2] = ["latency-by-percentile.svg", "latency-by-load.svg"];
const MARKUP: &str = "<script>a & b</script> *[c](d)* `|\n# e";
const MARKUP_SHOWN: &str = r"<script>a & b</script> *[c](d)* `|\n# e";

#[track_caller]
fn run_in(directory: &Path, status: i32, flags: &str, more: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringkv-loadgen"));
    let output = command.current_dir(directory).args(flags.split(' ')).args(more).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    output
}

/// The run's steps, as its saved JSON has them.
fn save(directory: &Path, fault: Fault, flags: &str, more: &[&str]) -> Vec<Value> {
    let mock = Mock::start(Protocol::Redis, fault);
    let common = format!("--target {} --keys 9 --value-size 16 --duration 200ms", mock.target);
    run_in(directory, 0, &format!("{common} --report {flags}"), more);
    let json = directory.join(flags.split(' ').next().unwrap()).join("report.json");
    let first: Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    [vec![first.clone()], first["later_steps"].as_array().unwrap().clone()].concat()
}

/// The texts of a plot, which must be well-formed, and how many points it marks.
fn read_plot(path: &Path) -> (Vec<String>, usize) {
    let svg = fs::read_to_string(path).unwrap();
    let document = Document::parse(&svg).unwrap();
    let named = |name| document.descendants().filter(move |node| node.has_tag_name(name));
    assert_eq!(named("script").count(), 0);
    let texts = named("text").map(|node| node.text().unwrap().trim().to_owned());
    (texts.collect(), named("circle").count())
}

#[test]
fn a_report_has_every_step_in_its_page_plots_and_histograms() {
    let directory = tempfile::tempdir().unwrap();
    let steps = save(directory.path(), Fault::None, "run --rate 500,2000", &[]);
    let counts =
        steps.iter().map(|step| [&step["rate"], &step["ops"]].map(|it| it.as_u64().unwrap()));
    assert_eq!(Vec::from_iter(counts), [[500, 100], [2000, 400]]);
    assert!(steps.iter().all(|step| step["freezes"]["count"].is_u64()));

    let run = directory.path().join("run");
    let page = fs::read_to_string(run.join("report.md")).unwrap();
    for part in ["--rate", "500,2000", "\n| 500 req/s |", "\n| 2,000 req/s |", PLOTS[0], PLOTS[1]] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    let (texts, _) = read_plot(&run.join(PLOTS[0]));
    assert!(["500 req/s", "2,000 req/s", "99%"].iter().all(|it| texts.contains(&it.to_string())));
    assert_eq!(read_plot(&run.join(PLOTS[1])).1, 4, "p50 and p99 of two steps");
    let log = fs::read_to_string(run.join("latency.hlog")).unwrap();
    assert!(log.contains("\nTag=500,") && log.contains("\nTag=2000,"), "{log}");
}

#[test]
fn without_a_rate_a_report_offers_shares_of_the_peak() {
    let directory = tempfile::tempdir().unwrap();
    let steps = save(directory.path(), Fault::None, "run", &[]);
    let peak = steps[0]["ops_per_second"].as_f64().unwrap();
    assert!(steps.len() == 6 && steps[0]["rate"].is_null());
    for (step, share) in steps[1..].iter().zip([0.1, 0.25, 0.5, 0.75, 0.9]) {
        assert!((step["rate"].as_f64().unwrap() - share * peak).abs() <= 1.0, "{step}");
    }
}

#[test]
fn a_run_in_which_nothing_succeeds_still_gets_its_report() {
    let directory = tempfile::tempdir().unwrap();
    let steps = save(directory.path(), Fault::LiesAboutRefusals, "run --reads 0 --rate 50%", &[]);
    assert!(steps.iter().all(|step| step["ops"] == 0 && step["errors"] != 0));
    assert_eq!(PLOTS.map(|plot| read_plot(&directory.path().join("run").join(plot)).1), [0, 0]);
    let page = fs::read_to_string(directory.path().join("run/report.md")).unwrap();
    assert!(page.contains("\n      ! READONLY \\u{1b}[2Jno"), "{page}");
}

#[test]
fn a_title_stays_text() {
    let directory = tempfile::tempdir().unwrap();
    save(directory.path(), Fault::None, "run --rate 500 --title", &[MARKUP]);
    for plot in PLOTS {
        assert_eq!(read_plot(&directory.path().join("run").join(plot)).0[0], MARKUP_SHOWN);
    }
    let page = fs::read_to_string(directory.path().join("run/report.md")).unwrap();
    let heading = r"# \<script\>a \& b\<\/script\> \*\[c\]\(d\)\* \`\|\\n\# e";
    assert_eq!(page.lines().next(), Some(heading));
    assert!(page.lines().all(|line| !line.contains("<script>") || line.starts_with("    ")));
}

#[test]
fn saved_runs_are_drawn_side_by_side() {
    let directory = tempfile::tempdir().unwrap();
    let here = directory.path();
    save(here, Fault::None, "a --rate 500,1000", &[]);
    save(here, Fault::None, "b --rate 1000", &[]);
    let hostile = format!("{MARKUP}\u{ffff}=b");
    run_in(here, 0, "compare --into both --rate 1000 old=a old=b/latency.hlog", &[&hostile]);
    for (plot, points) in PLOTS.into_iter().zip([0, 6]) {
        let (texts, marked) = read_plot(&here.join("both").join(plot));
        assert_eq!(texts.iter().filter(|text| *text == "old").count(), 1);
        assert!(texts.contains(&format!("{MARKUP_SHOWN}\u{fffd}")), "{texts:?}");
        assert_eq!(marked, points);
    }

    for (runs, advice) in [
        ("a=a b=b", "b has no step of 500 req/s"),
        ("a=a/report.md", "not a latency.hlog"),
        ("a=nowhere", "cannot read"),
        ("a", "name the run"),
    ] {
        let output = run_in(here, 2, &format!("compare --into none {runs}"), &[]);
        assert!(String::from_utf8(output.stderr).unwrap().contains(advice), "{runs}");
    }
    assert!(!here.join("none").exists());
}

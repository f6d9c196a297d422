//! What `--report` and `compare` leave on disk: a `page`, its `plot`s, and the `histograms` from
//! which the plots can be drawn again.

mod histograms;
mod page;
mod plot;

use std::fs;
use std::path::Path;

use self::plot::Series;
use crate::Error;
use crate::options::{Compare, Options};
use crate::report::{Latencies, Report};

const PAGE: &str = "report.md";
const JSON: &str = "report.json";
const HISTOGRAMS: &str = "latency.hlog";
const BY_PERCENTILE: &str = "latency-by-percentile.svg";
const BY_LOAD: &str = "latency-by-load.svg";

/// Called before the run too, so that a bad directory does not cost its results.
pub(crate) fn prepare(directory: &Path) -> Result<(), Error> {
    fs::create_dir_all(directory)
        .map_err(|error| Error::Invalid(format!("cannot create {directory:?}: {error}")))
}

pub(crate) fn report(directory: &Path, options: &Options, report: &Report) -> Result<(), Error> {
    let steps: Vec<_> = report.steps().map(|step| &step.latencies).collect();
    let names: Vec<_> = steps.iter().map(|step| pace(step.rate)).collect();
    let each = names.iter().zip(&steps).map(|(name, &step)| Series { name, steps: vec![step] });
    let each: Vec<_> = each.collect();
    let title = options.title.as_deref();

    write(directory, HISTOGRAMS, histograms::encode(&steps))?;
    write(directory, JSON, report.to_json() + "\n")?;
    write(directory, PAGE, page::render(title, report))?;
    write(directory, BY_PERCENTILE, plot::by_percentile(title, &each)?)?;
    write(directory, BY_LOAD, plot::by_load(title, &[Series { name: "this run", steps }])?)
}

pub(crate) fn compare(compare: &Compare) -> Result<(), Error> {
    let mut systems: Vec<(&str, Vec<Latencies>)> = Vec::new();
    for (name, path) in &compare.runs {
        let at = systems.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            systems.push((name, Vec::new()));
            systems.len() - 1
        });
        let file = if path.is_dir() { path.join(HISTOGRAMS) } else { path.clone() };
        fs::read(&file)
            .map_err(|error| error.to_string())
            .and_then(|log| histograms::pool(&log, &mut systems[at].1))
            .map_err(|why| Error::Invalid(format!("cannot read {file:?}: {why}")))?;
    }

    let rate = compare.rate.or(systems[0].1[0].rate);
    let (mut at_rate, mut whole) = (Vec::new(), Vec::new());
    for (name, steps) in &systems {
        let step = steps.iter().find(|step| step.rate == rate).ok_or_else(|| {
            Error::Invalid(format!("{name} has no step of {}; choose with --rate", pace(rate)))
        })?;
        at_rate.push(Series { name, steps: vec![step] });
        whole.push(Series { name, steps: steps.iter().collect() });
    }
    let title = compare.title.as_deref();
    let with_pace = title.map_or(pace(rate), |title| format!("{title}, {}", pace(rate)));
    prepare(&compare.into)?;
    write(&compare.into, BY_PERCENTILE, plot::by_percentile(Some(&with_pace), &at_rate)?)?;
    write(&compare.into, BY_LOAD, plot::by_load(title, &whole)?)
}

fn write(directory: &Path, name: &str, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    let path = directory.join(name);
    fs::write(&path, contents).map_err(|cause| Error::Write { path, cause })
}

fn pace(rate: Option<u64>) -> String {
    rate.map_or("closed loop".into(), |rate| format!("{} req/s", grouped(rate as f64)))
}

/// A whole number, with commas between its thousands.
fn grouped(number: f64) -> String {
    let mut text = format!("{number:.0}");
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_grouped() {
        let texts = [0.0, 999.4, 999.5, 17_000.0, 123_456.0, 1_234_567.0].map(super::grouped);
        assert_eq!(texts, ["0", "999", "1,000", "17,000", "123,456", "1,234,567"]);
    }
}

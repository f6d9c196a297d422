//! Times as people spell them in a file.

use jiff::civil::DateTime;
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::{Offset, TimeZone};

/// A day, then perhaps a time, then perhaps an offset.
const DAYS: [&str; 15] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%d/%m/%Y",
    "%d-%m-%Y",
    "%m/%d/%Y",
    "%m-%d-%Y",
    "%m.%d.%Y",
];
const TIMES: [&str; 5] = ["", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p"];
const OFFSETS: [&str; 5] = ["", "Z", " UTC", " %:z", " %z"];

#[derive(Clone, Debug, clap::Args)]
pub(super) struct Times {
    /// How to read a date such as 01/04/2026
    #[arg(long, ignore_case = true, requires = "sort")]
    pub(super) date_order: Option<DateOrder>,
    /// The zone of times that have no offset, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = TimeZone::get, requires = "sort")]
    pub(super) time_zone: Option<TimeZone>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum DateOrder {
    /// Day first
    Dmy,
    /// Month first
    Mdy,
}

/// A time as it is written, and its offset if it has one.
type Reading = (DateTime, Option<Offset>);

impl Times {
    pub(super) fn in_utc(&self, text: &str) -> Result<DateTime, &'static str> {
        let (local, offset) = self.reading(text)?;
        let zone = offset.map(TimeZone::fixed).or_else(|| self.time_zone.clone());
        let instant = zone.unwrap_or(TimeZone::UTC).to_ambiguous_timestamp(local);
        if instant.is_ambiguous() {
            return Err(
                "which a change of the clocks skips or repeats in that zone; give its offset",
            );
        }
        instant.compatible().map(|it| Offset::UTC.to_datetime(it)).or(Err("which is too far off"))
    }

    fn reading(&self, text: &str) -> Result<Reading, &'static str> {
        let mut iso = text.parse().map(|time| (Offset::UTC.to_datetime(time), Some(Offset::UTC)));
        // The name of a zone would be ignored.
        if !text.contains('[') {
            iso = iso.or_else(|_| text.parse().map(|time| (time, None)));
        }
        let is_usual = |(time, _): &Reading| (1000..).contains(&time.year());
        if let Some(time) = iso.ok().filter(is_usual) {
            return Ok(time);
        }
        let is_allowed = |day: &&&str| match self.date_order {
            Some(DateOrder::Dmy) => !day.starts_with("%m"),
            Some(DateOrder::Mdy) => !(day.starts_with("%d") && day.contains("%m")),
            None => true,
        };
        let mut readings =
            DAYS.iter().filter(is_allowed).filter_map(|day| spelt(day, text)).filter(is_usual);
        let first = readings.next().ok_or_else(|| why_no_time(text))?;
        match readings.all(|other| other == first) {
            true => Ok(first),
            false => Err(
                "which may have its day or its month first; say which with --date-order dmy or mdy",
            ),
        }
    }
}

fn why_no_time(text: &str) -> &'static str {
    let has_year = text.split(|c: char| !c.is_ascii_digit()).any(|number| number.len() == 4);
    if text.is_empty() {
        "and every row needs a time"
    } else if text.parse::<f64>().is_ok() {
        "a number that may be in any unit; save it as a date, or sort by it as :int"
    } else if !has_year {
        "which has no year of four digits"
    } else {
        "which is not a time such as 2026-04-01T09:30:00Z; it needs a real day in any --date-order given, an English month, and an offset in place of a zone's name"
    }
}

fn spelt(day: &str, text: &str) -> Option<Reading> {
    let (day, length) = BrokenDownTime::parse_prefix(day, text).ok()?;
    let (day, rest) = (day.to_date().ok()?, text[length..].trim_start_matches([',', 'T']));
    let mut formats = TIMES.iter().flat_map(|time| OFFSETS.map(|offset| format!("{time}{offset}")));
    let time = formats.find_map(|format| BrokenDownTime::parse(format, rest).ok())?;
    let local = day.to_datetime(if time.hour().is_some() {
        time.to_time().ok()?
    } else {
        Default::default()
    });
    let is_utc = rest.ends_with('Z') || rest.ends_with("UTC");
    Some((local, time.offset().or(is_utc.then_some(Offset::UTC))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_applies_to_times_without_an_offset_unless_it_leaves_them_in_doubt() {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let times = Times { date_order: None, time_zone: Some(berlin) };
        let in_utc = |text| times.in_utc(text).map(|time| time.to_string());
        for text in [
            "2026-04-13 11:30",
            "13.04.2026 11:30",
            "2026-04-13T09:30Z",
            "13.04.2026 09:30Z",
            "13.04.2026 09:30 UTC",
            "13.04.2026 10:30 +01:00",
        ] {
            assert_eq!(in_utc(text).as_deref(), Ok("2026-04-13T09:30:00"), "{text}");
        }
        assert_eq!(in_utc("13.01.2026 11:30").as_deref(), Ok("2026-01-13T10:30:00"));
        for text in ["2026-03-29 02:30", "2026-10-25 02:30"] {
            assert!(in_utc(text).unwrap_err().contains("change of the clocks"), "{text}");
        }
    }
}

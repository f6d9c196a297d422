//! Which columns make a row's key, sort key and index terms, and how cells become a sort key.

use std::borrow::Cow;
use std::io::Write;
use std::str::FromStr;

use encoding_rs::Encoding;
use ringkv_client::json::Record;

use super::times::Times;

#[derive(Clone, Debug, clap::Args)]
pub(super) struct Columns {
    /// The column that holds each row's key. Without it, the file is an export
    #[arg(long, value_name = "COL")]
    pub(super) key: Option<String>,
    /// The columns that make the sort key
    #[arg(long, value_name = "COL[:time|:int],...", value_delimiter = ',', requires = "key")]
    sort: Vec<SortColumn>,
    /// A column to look rows up by, under its own name; may be repeated
    #[arg(long, value_name = "COL", value_delimiter = ',', requires = "key")]
    pub(super) index: Vec<String>,
    #[command(flatten)]
    times: Times,
    /// The file's encoding, such as windows-1252 [default: UTF-8, or UTF-16 with a byte-order mark]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub(super) encoding: Option<&'static Encoding>,
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("give a name such as windows-1252, latin1 or shift_jis")
}

#[derive(Clone, Debug)]
struct SortColumn {
    name: String,
    kind: SortKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SortKind {
    Text,
    Time,
    Int,
}

impl FromStr for SortColumn {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, kind) = match text.rsplit_once(':') {
            Some((name, kind)) if kind.eq_ignore_ascii_case("time") => (name, SortKind::Time),
            Some((name, kind)) if kind.eq_ignore_ascii_case("int") => (name, SortKind::Int),
            _ => (text, SortKind::Text),
        };
        Ok(Self { name: name.into(), kind })
    }
}

/// Where `wanted` is among `names`: as it is, or else in another letter case or spacing.
pub(super) fn find<'a>(
    wanted: &str,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Option<usize> {
    let plain = |name: &str| name.trim().to_lowercase().replace([' ', '-'], "_");
    names
        .clone()
        .position(|name| name == wanted)
        .or_else(|| names.map(plain).position(|name| name == plain(wanted)))
}

impl Columns {
    /// The key's, the sort key's, then the indexes'.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.key
            .iter()
            .chain(self.sort.iter().map(|column| &column.name))
            .chain(&self.index)
            .map(String::as_str)
    }

    /// How many of those every row must have.
    pub(super) fn needed(&self) -> usize {
        1 + self.sort.len()
    }

    /// `cells` are in the order of [`Columns::names`].
    pub(super) fn record(&self, cells: &[Cow<'_, str>], value: Vec<u8>) -> Result<Record, String> {
        let (sort_cells, index_cells) = cells[1..].split_at(self.sort.len());
        let mut sort = Vec::new();
        for (at, (column, cell)) in self.sort.iter().zip(sort_cells).enumerate() {
            let pushed = self.push_part(&mut sort, column.kind, cell, at + 1 == self.sort.len());
            pushed.map_err(|cause| format!("{} is {cell:?}, {cause}", column.name))?;
        }
        let terms = self.index.iter().zip(index_cells).filter(|(_, cell)| !cell.is_empty());
        let terms = terms.map(|(name, cell)| (name.clone(), cell.as_bytes().into())).collect();
        Ok(Record { key: cells[0].as_bytes().into(), sort, values: vec![(value, None)], terms })
    }

    /// Numbers and times have one width. Text ends with a byte that sorts below all that it holds.
    fn push_part(
        &self,
        sort: &mut Vec<u8>,
        kind: SortKind,
        cell: &str,
        is_last: bool,
    ) -> Result<(), &'static str> {
        _ = match kind {
            SortKind::Text if is_last => sort.write_all(cell.as_bytes()),
            SortKind::Text => cell.bytes().try_for_each(|byte| match byte {
                ..=2 => sort.write_all(&[2, b'0' + byte]),
                _ => sort.write_all(&[byte]),
            }),
            SortKind::Time => {
                // With the fraction last, a bound such as 09:30:00Z sorts before all of its second.
                let time = self.times.in_utc(cell.trim())?;
                write!(sort, "{time:.0}Z.{:09}", time.subsec_nanosecond())
            }
            SortKind::Int => match (digits(cell).parse::<u64>(), digits(cell).parse::<i64>()) {
                (Ok(number), _) => write!(sort, "{number:020}"),
                (_, Ok(0)) => write!(sort, "{:020}", 0),
                (_, Ok(number)) => write!(sort, "-{:019}", number.abs_diff(i64::MIN)),
                _ => return Err("which is not a whole number in plain digits"),
            },
        };
        sort.extend((!is_last).then_some(if kind == SortKind::Text { 1 } else { b'|' }));
        Ok(())
    }
}

/// `7.0` and `7,0` are 7. But `7.000` may be 7,000, and a longer number may have been rounded as a float.
fn digits(cell: &str) -> &str {
    let cell = cell.trim();
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| cell.strip_suffix(zeros));
    whole.filter(|whole| whole.len() <= 15).unwrap_or(cell)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transfer::times::DateOrder;

    fn sort_key(
        spec: &str,
        date_order: Option<DateOrder>,
        cells: &[&str],
    ) -> Result<String, String> {
        let sort = spec.split(',').map(|column| column.parse().unwrap()).collect();
        let times = Times { date_order, time_zone: None };
        let columns =
            Columns { key: Some("k".into()), sort, index: Vec::new(), times, encoding: None };
        let cells: Vec<_> = ["k"].iter().chain(cells).map(|&cell| cell.into()).collect();
        columns.record(&cells, Vec::new()).map(|record| String::from_utf8(record.sort).unwrap())
    }

    #[test]
    fn a_time_gives_one_key_however_it_is_spelt() {
        for text in [
            "2026-04-13T09:30:00Z",
            "2026-04-13 09:30",
            "2026-04-13T15:00:00.000+05:30",
            " 2026/4/13 9:30:00 ",
            "13.04.2026 09:30",
            "13/04/2026 09:30:00",
            "4/13/2026 9:30 AM",
            "13-Apr-2026 09:30 UTC",
            "April 13, 2026, 9:30:00 am",
            "2026-04-13 11:30:00 +0200",
        ] {
            assert_eq!(
                sort_key("t:time", None, &[text]).unwrap(),
                "2026-04-13T09:30:00Z.000000000",
                "{text}"
            );
        }
        for (text, cause) in [
            ("01/04/2026", "month first"),
            ("01.04.2026", "month first"),
            ("19.04.26", "four digits"),
            ("46132", "unit"),
        ] {
            assert!(sort_key("t:time", None, &[text]).unwrap_err().contains(cause), "{text}");
        }
        assert!(
            sort_key("t:time", Some(DateOrder::Dmy), &["01/04/2026"])
                .unwrap()
                .starts_with("2026-04-01T00")
        );
        assert!(
            sort_key("t:time", Some(DateOrder::Mdy), &["01/04/2026"])
                .unwrap()
                .starts_with("2026-01-04T00")
        );
        let dotted = sort_key("t:time", Some(DateOrder::Mdy), &["04.01.2026 9:30:00.25"]);
        assert_eq!(dotted.unwrap(), "2026-04-01T09:30:00Z.250000000");
        for bad in [
            "",
            "46113",
            "01/04/26",
            "2026-02-30",
            "1775035800",
            "2026-04-13T09:30:00[Asia/Kolkata]",
        ] {
            assert!(sort_key("t:time", None, &[bad]).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_whole_number_may_have_a_point_unless_that_leaves_it_in_doubt() {
        let key = |text| sort_key("n:int", None, &[text]);
        assert_eq!([key("7.0"), key(" 7,00")], [key("7"), key("07")]);
        assert!(["7.000", "7.5", "9007199254740992.0"].iter().all(|text| key(text).is_err()));
    }

    #[test]
    fn joined_columns_keep_their_order_and_stay_distinct() {
        let (texts, numbers) = (
            ["", "\0", "\u{1}", "\u{2}0", "a", "a b", "ab", "a|"],
            ["-9223372036854775808", "-10", "-9", "-0", "9", "10"],
        );
        let rows =
            texts.iter().flat_map(|a| numbers.iter().flat_map(move |n| texts.map(|b| [*a, *n, b])));
        let keys: Vec<_> = rows.map(|cells| sort_key("a,n:int,b", None, &cells).unwrap()).collect();
        assert!(keys.is_sorted_by(|a, b| a < b));
    }
}

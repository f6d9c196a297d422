use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::limits::ROW_BYTES_MAX;

const ROW: RowFields = RowFields {
    table: TableId(7),
    key: b"abc",
    sort: b"s",
    timestamp: Timestamp(0x0102),
    expiry: Some(Timestamp(0x0304)),
    kind: Kind::Value,
    terms: &[(b"n", b"tt")],
    value: b"vv",
};

#[test]
fn the_encoding_is_pinned() {
    let expected = [
        &b"\x50\x39\x2f\x89\x94\x5f\xaf\x78\x07\0\0\0\x03\0\x01\0abcs"[..],
        b"\x02\x01\0\0\0\0\0\0\x04\x03\0\0\0\0\0\0\0\x07\0\0\0",
        b"\x01\0n\x02\0ttvv",
    ];
    let row = ROW.encode().unwrap();
    let row = row.view();
    assert_eq!(row.bytes(), expected.concat());
    assert_eq!((row.key().table(), row.key().partition()), (ROW.table, ROW.key));
    assert_eq!((row.key().sort(), row.value()), (ROW.sort, ROW.value));
    assert_eq!((row.timestamp(), row.expiry()), (ROW.timestamp, ROW.expiry));
    assert_eq!(row.terms().collect::<Vec<_>>(), ROW.terms);
}

#[test]
fn limits_are_inclusive() {
    let big = vec![1; VALUE_BYTES_MAX + 1];
    let (key, value) = (&big[..KEY_BYTES_MAX], &big[1..]);
    let largest = RowFields { key, sort: key, value, terms: &[(key, key); TERMS_MAX], ..ROW };
    assert!(largest.encode().unwrap().view().bytes().len() < ROW_BYTES_MAX);
    assert_eq!(RowFields { value: &big, ..ROW }.encode(), Err(RowError::ValueTooLarge));
    assert_eq!(RowFields { key: b"", ..ROW }.encode(), Err(RowError::EmptyKey));
    let key = &big[..KEY_BYTES_MAX + 1];
    assert_eq!(RowFields { key, ..ROW }.encode(), Err(RowError::KeyTooLarge(key.len())));
}

#[test]
fn a_row_is_live_until_its_expiry() {
    let row = ROW.encode().unwrap();
    assert!(row.view().is_live(Timestamp(0x0303)));
    assert!(!row.view().is_live(Timestamp(0x0304)));
}

fn version() -> impl Strategy<Value = Row> {
    (0..3_u64, proptest::option::of(vec(0..2_u8, 0..3))).prop_map(|(micros, value)| {
        let kind = if value.is_some() { Kind::Value } else { Kind::Tombstone };
        let (timestamp, value) = (Timestamp(micros), &value.unwrap_or_default());
        RowFields { timestamp, kind, value, terms: &[], ..ROW }.encode().unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn merging_ignores_order_grouping_and_repeats(a in version(), b in version(), c in version()) {
        let merge = |x: &Row, y: &Row| x.clone().merge(y.clone());
        prop_assert_eq!(merge(&a, &b), merge(&b, &a));
        prop_assert_eq!(merge(&merge(&a, &b), &c), merge(&a, &merge(&b, &c)));
        prop_assert_eq!(merge(&a, &a), a);
    }

    #[test]
    fn whatever_parses_can_be_read(at in 0..50_usize, byte: u8, cut in 0..4_usize) {
        let mut bytes = ROW.encode().unwrap().view().bytes().to_vec();
        bytes[at] = byte;
        bytes.truncate(bytes.len() - cut);
        if let Ok(row) = RowRef::parse(&bytes) {
            let terms: usize = row.terms().map(|(name, term)| 4 + name.len() + term.len()).sum();
            let parts = row.key().bytes().len() + VERSION_BYTES + terms + row.value().len();
            prop_assert_eq!(parts, bytes.len());
        }
    }
}

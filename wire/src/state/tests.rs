use proptest::prelude::*;

use super::*;

const KINDS: [Kind; 3] = [Kind::Siblings, Kind::Counter, Kind::Set];

/// A replica beside a naive model of it: every event that it knows of, and those that are undone.
#[derive(Clone)]
struct Replica {
    row: Row,
    known: BTreeMap<usize, u8>,
    undone: BTreeSet<usize>,
}

fn request(kind: Kind, value: &[u8], time: usize) -> Row {
    RowFields { key: b"k", kind, value, timestamp: Timestamp(time as u64), ..Default::default() }
        .encode()
        .unwrap()
}

/// Each step is an action, the replica that takes it, another replica and a value.
fn play(kind: Kind, steps: &[(u8, usize, usize, u8)]) -> Vec<Replica> {
    let key = request(Kind::Value, b"", 0);
    let key = key.view().key();
    let empty = Replica {
        row: State::new(kind).to_row(key, Timestamp(0)),
        known: [].into(),
        undone: [].into(),
    };
    let mut replicas = vec![empty; 3];
    for (event, &(action, at, other, value)) in steps.iter().enumerate() {
        let (other, own) = (replicas[other].clone(), &mut replicas[at]);
        // What removes was read at another replica, which the coordinator then merges in.
        if action >= 2 {
            own.row = own.row.clone().merge(other.row.clone());
            own.known.extend(&other.known);
            own.undone.extend(&other.undone);
        }
        let context = (action >= 3).then(|| State::of(&other.row).unwrap().context(key));
        let members = |add, remove| Change::Members { add, remove };
        let (change, row_kind) = match (action, kind) {
            (2, _) => continue,
            (4, _) | (3, Kind::Counter) => (Change::Row, Kind::Tombstone),
            (3, Kind::Set) => (members(vec![], vec![vec![value]]), Kind::Value),
            (_, Kind::Set) => (members(vec![vec![value]], vec![]), Kind::Value),
            (_, Kind::Counter) => (Change::Increment(value.into()), Kind::Value),
            _ => (Change::Row, Kind::Value),
        };
        let is_undone =
            |held: u8| action == 4 || action == 3 && (kind != Kind::Set || held == value);
        own.undone.extend(other.known.iter().filter(|it| is_undone(*it.1)).map(|it| it.0));
        if action < 2 || (action, kind) == (3, Kind::Siblings) {
            own.known.insert(event, value);
        }
        let row = request(row_kind, &[value][..usize::from(row_kind == Kind::Value)], event);
        let mut state = State::of(&own.row).unwrap();
        state.apply(
            &Update { change, context },
            row.view(),
            Actor { incarnation: at as u64, serial: event as u64 / 9 },
        );
        own.row = state.to_row(key, row.view().timestamp());
    }
    replicas
}

fn steps() -> impl Strategy<Value = Vec<(u8, usize, usize, u8)>> {
    prop::collection::vec((0..5_u8, 0..3_usize, 0..3_usize, 0..4_u8), 0..40)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn each_merge_is_commutative_associative_and_idempotent(steps in steps()) {
        for kind in KINDS {
            let rows: Vec<_> = play(kind, &steps).into_iter().map(|replica| replica.row).collect();
            let merge = |a: &Row, b: &Row| State::merge_rows(a, b).unwrap();
            let [a, b, c] = &rows[..] else { unreachable!() };
            prop_assert_eq!(merge(a, b), merge(b, a));
            prop_assert_eq!(merge(&merge(a, b), c), merge(a, &merge(b, c)));
            prop_assert_eq!(&merge(a, a), a);
            prop_assert_eq!(merge(&merge(a, b), b), merge(a, b));
        }
    }

    #[test]
    fn each_state_holds_what_is_known_and_not_undone(steps in steps()) {
        for (kind, replica) in KINDS.into_iter().flat_map(|kind| play(kind, &steps).into_iter().map(move |it| (kind, it))) {
            let left = replica.known.iter().filter(|it| !replica.undone.contains(it.0));
            let (mut left, state) = (Vec::from_iter(left.map(|it| *it.1)), State::of(&replica.row).unwrap());
            let mut held = Vec::from_iter(state.items().map(|item| item.value[0]));
            prop_assert_eq!(replica.row.view().is_live(Timestamp(99)), !left.is_empty());
            for list in [&mut left, &mut held] {
                list.sort_unstable();
                list.dedup_by(|a, b| kind == Kind::Set && a == b);
            }
            match kind {
                Kind::Counter => prop_assert_eq!(state.count(), left.into_iter().map(i128::from).sum::<i128>()),
                _ => prop_assert_eq!(held, left),
            }
        }
    }

    #[test]
    fn bad_bytes_are_never_a_panic(steps in steps(), at: usize, byte: u8) {
        for kind in KINDS {
            let mut bytes = State::of(&play(kind, &steps)[0].row).unwrap().encode();
            let at = at % bytes.len();
            bytes[at] = byte;
            let whole = State::decode(kind, bytes.clone().into());
            prop_assert!(whole.is_none_or(|state| State::decode(kind, state.encode().into()) == Some(state)));
            State::decode(kind, bytes[..at].to_vec().into());
        }
    }
}

#[test]
fn the_format_is_pinned() {
    let encoded = |kind| State::of(&play(kind, &[(0, 1, 0, 3)])[1].row).unwrap().encode();
    let clock = [&1_u32.to_le_bytes()[..], [1, 0, 1].map(u64::to_le_bytes).as_flattened()].concat();
    let item = [&[0; 4][..], &1_u64.to_le_bytes(), &[0; 8], &[1, 0, 0, 0, 3]].concat();
    assert_eq!(encoded(Kind::Set), [clock.clone(), item].concat());
    assert_eq!(encoded(Kind::Counter), [&clock[..], &3_i128.to_le_bytes(), &[0; 24]].concat());
}

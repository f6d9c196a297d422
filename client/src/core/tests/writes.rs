//! The rules of check-then-write, and the honesty of the four outcomes.

use super::*;

const HOUR_MICROS: u64 = 3_600_000_000;

fn stale(above: &Asked) -> Answer {
    Answer::Stale { highest: Timestamp(above.stamp().1.0 + 1000) }
}

/// A put whose first attempt is on a frozen node that has read it, and whose second is elsewhere.
fn two_attempts(script: &mut Script) -> (Asked, Asked) {
    script.put();
    let first = script.next();
    script.set_mode(first.node, Mode::Frozen);
    let second = script.next();
    assert_eq!(second.stamp(), (Stamping::Repeated, first.stamp().1));
    (first, second)
}

fn written(timestamp: Timestamp) -> Result<Output, crate::Error> {
    Ok(Output::Written(crate::Receipt { timestamp, sloppy: false }))
}

#[test]
fn stamps_rise_though_the_wall_clock_stands_or_goes_back() {
    let mut script = Script::new(3);
    let mut last = Timestamp(0);
    for offset in [0, 0, -500, -500, 10] {
        script.wall_offset_micros = offset;
        script.put();
        let (stamping, stamp) = script.answer_next(Answer::Done).stamp();
        assert!(stamping == Stamping::Fresh && stamp > last);
        assert_eq!(script.result(), written(stamp));
        last = stamp;
    }
}

#[test]
fn a_stale_write_is_raised_above_the_highest_and_so_are_later_ones() {
    let mut script = Script::new(3);
    script.put();
    let first = script.next();
    script.answer(&first, stale(&first));
    let raised = Timestamp(first.stamp().1.0 + 1001);
    assert_eq!(script.answer_next(Answer::Done).stamp(), (Stamping::Raised, raised));
    assert_eq!(script.result(), written(raised));
    script.put();
    assert!(script.next().stamp().1 > raised);
}

#[test]
fn a_write_is_raised_only_once() {
    let mut script = Script::new(3);
    script.put();
    for _ in 0..2 {
        let asked = script.next();
        script.answer(&asked, stale(&asked));
    }
    assert_eq!(script.error_kind(), ErrorKind::Refused);
}

#[test]
fn a_raised_write_stays_raised_under_its_stamp() {
    let mut script = Script::new(3);
    script.put();
    let first = script.next();
    script.answer(&first, stale(&first));
    let raised = script.answer_next(failed(FailureKind::Unknown));
    assert_eq!(script.answer_next(Answer::Done).stamp(), raised.stamp());
    assert_eq!(script.result(), written(raised.stamp().1));
}

#[test]
fn a_declined_write_is_still_fresh_and_may_be_raised() {
    let mut script = Script::new(3);
    script.put();
    let first = script.answer_next(failed(FailureKind::Unavailable));
    let second = script.answer_next(stale(&first));
    assert_ne!(first.node, second.node);
    assert_eq!(second.stamp(), first.stamp());
    assert_eq!(script.next().stamp().0, Stamping::Raised);
}

#[test]
fn once_a_write_may_have_been_sent_it_is_repeated_and_stale_means_unknown() {
    for lost_with_connection in [false, true] {
        let mut script = Script::new(3);
        script.put();
        let first = script.next();
        match lost_with_connection {
            true => script.set_mode(first.node, Mode::Dead),
            false => script.answer(&first, failed(FailureKind::Unknown)),
        }
        let second = script.answer_next(stale(&first));
        assert_eq!(second.stamp(), (Stamping::Repeated, first.stamp().1));
        assert_eq!(script.error_kind(), ErrorKind::Unknown);
    }
}

#[test]
fn no_later_answer_makes_a_write_that_may_have_been_sent_refused_or_invalid() {
    use FailureKind::{Invalid, Overloaded, Unavailable, UnknownTable};
    let skew = Answer::ClockSkew { node_time: Timestamp(WALL_START - HOUR_MICROS) };
    for answer in [Invalid, Overloaded, Unavailable, UnknownTable].map(failed).iter().chain([&skew])
    {
        let mut script = Script::new(3);
        script.put();
        let stamp = script.answer_next(failed(FailureKind::Unknown)).stamp().1;
        for retry in script.answer_all(answer) {
            assert_eq!(retry.stamp(), (Stamping::Repeated, stamp));
        }
        assert_eq!(script.error_kind(), ErrorKind::Unknown, "{answer:?}");
    }
}

#[test]
fn a_write_that_every_node_declined_is_refused_within_a_second() {
    for kind in [FailureKind::Unavailable, FailureKind::Overloaded] {
        let mut script = Script::new(3);
        script.put();
        let attempts = script.answer_all(&failed(kind));
        assert!(attempts.iter().all(|asked| asked.stamp().0 == Stamping::Fresh));
        assert_eq!(attempts.len(), if kind == FailureKind::Overloaded { 6 } else { 18 });
        let error = script.result().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert!(error.to_string().contains("scripted") && !error.is_unreachable());
        assert!((ms(300)..ms(1000)).contains(&script.time), "{:?}", script.time);
    }
}

#[test]
fn a_write_that_a_node_declined_at_the_end_of_its_time_stays_refused() {
    let mut script = Script::new(1);
    script.put();
    let asked = script.next();
    script.pass(ms(asked.request.timeout_ms.into()));
    script.answer(&asked, failed(FailureKind::Unavailable));
    assert_eq!(script.error_kind(), ErrorKind::Refused);
}

#[test]
fn stale_waits_for_an_outstanding_attempt_which_may_say_done() {
    let mut script = Script::new(3);
    let (first, second) = two_attempts(&mut script);
    script.answer(&second, stale(&second));
    script.pass(ms(500));
    script.answer(&first, Answer::Done);
    assert_eq!(script.result(), written(first.stamp().1));
}

#[test]
fn stale_beside_an_attempt_that_is_never_answered_is_unknown() {
    for mode in [Mode::Frozen, Mode::Dead] {
        let mut script = Script::new(3);
        let (first, second) = two_attempts(&mut script);
        script.answer(&second, stale(&second));
        script.set_mode(first.node, mode);
        assert_eq!(script.error_kind(), ErrorKind::Unknown);
    }
}

#[test]
fn a_write_is_raised_once_all_its_attempts_have_said_that_they_sent_nothing() {
    let mut script = Script::new(3);
    let (first, second) = two_attempts(&mut script);
    script.answer(&second, stale(&second));
    script.answer(&first, failed(FailureKind::Unavailable));
    assert_eq!(script.next().stamp().0, Stamping::Raised);
}

#[test]
fn clock_skew_corrects_the_clock_for_this_write_and_later_ones() {
    for offset in [HOUR_MICROS as i64, -(HOUR_MICROS as i64)] {
        let mut script = Script::new(3);
        let node_time = script.now().wall;
        script.wall_offset_micros = offset;
        script.put();
        script.put();
        let refused = [script.next(), script.next()];
        refused.iter().for_each(|asked| script.answer(asked, Answer::ClockSkew { node_time }));
        script.put();
        let stamps = [(); 3].map(|()| script.next().stamp());
        assert!(stamps.is_sorted_by(|a, b| a.1 < b.1), "{stamps:?}");
        for (stamping, stamp) in stamps {
            assert!(stamping == Stamping::Fresh && stamp.0.abs_diff(node_time.0) < 10);
        }
    }
}

#[test]
fn a_clock_that_was_raised_too_far_ahead_comes_back() {
    let mut script = Script::new(3);
    let node_time = script.now().wall;
    script.put();
    script.answer_next(Answer::Stale { highest: Timestamp(node_time.0 + HOUR_MICROS) });
    script.answer_next(Answer::Done);
    script.result().unwrap();

    script.put();
    script.answer_next(Answer::ClockSkew { node_time });
    script.answer_next(Answer::ClockSkew { node_time });
    assert!(script.next().stamp().1.0.abs_diff(node_time.0) < 100_000);
}

#[test]
fn a_callers_timestamp_is_never_changed() {
    let options = WriteOptions { timestamp: Some(Timestamp(42)), ..Default::default() };
    let skew = Answer::ClockSkew { node_time: Timestamp(1) };
    let mut script = Script::new(3);
    script.put_with(options);
    script.answer_next(skew);
    assert_eq!(script.error_kind(), ErrorKind::Invalid);

    script.put_with(options);
    script.answer_next(failed(FailureKind::Unknown));
    assert_eq!(script.answer_next(Answer::Superseded).stamp(), (Stamping::Caller, Timestamp(42)));
    assert_eq!(script.error_kind(), ErrorKind::Superseded);
}

#[test]
fn a_frame_whose_last_byte_never_left_was_not_sent() {
    let mut probe = Script::new(3);
    let room_before = probe.socket_room;
    probe.put();
    let frame_bytes = room_before - probe.socket_room;

    for (room, stamping) in [(frame_bytes - 1, Stamping::Fresh), (frame_bytes, Stamping::Repeated)]
    {
        let mut script = Script::new(3);
        script.socket_room = room;
        script.put();
        script.asked.clear();
        script.socket_room = usize::MAX;
        let attempt = script.core.operations.iter().next().unwrap().1.attempts[0];
        script.set_mode(script.core.links[attempt.link].node, Mode::Dead);
        assert_eq!(script.next().stamp().0, stamping);
    }
}

#[test]
fn at_the_deadline_a_write_is_unknown_if_it_left_and_else_refused_and_never_sent() {
    let mut script = Script::new(1);
    script.set_mode(0, Mode::Frozen);
    script.put();
    script.pass(ms(100));
    script.put();
    assert_eq!(script.error_kind(), ErrorKind::Unknown);
    assert!((TIMEOUT_DEFAULT..TIMEOUT_DEFAULT + ms(2)).contains(&script.time));
    assert_eq!(script.error_kind(), ErrorKind::Refused);
    script.set_mode(0, Mode::Running);
    script.pass(ms(1000));
    assert!(script.asked.iter().all(|asked| asked.stamp().1.0 < WALL_START + 50_000));
}

#[test]
fn a_write_follows_its_table_name_to_a_new_table_and_is_checked_there() {
    let mut script = Script::new(3);
    script.create_table("t");
    script.put_with(WriteOptions { table: "t", sort: b"s", ..Default::default() });
    let first = script.next();
    script.answer(&first, stale(&first));
    script.create_table("t");
    script.answer_next(failed(FailureKind::UnknownTable));

    let last = script.next();
    assert_eq!(last.key().table().0, first.key().table().0 + 1);
    assert_eq!((last.key().partition(), last.key().sort()), (&b"k"[..], &b"s"[..]));
    assert_eq!(RowRef::parse(&last.body).unwrap().value(), b"v");
    assert_eq!(last.stamp().0, Stamping::Fresh);
}

#[test]
fn a_write_that_may_be_in_a_dropped_table_does_not_go_on_to_its_successor() {
    let mut script = Script::new(3);
    script.create_table("t");
    script.put_with(WriteOptions { table: "t", ..Default::default() });
    script.answer_next(failed(FailureKind::Unknown));
    script.create_table("t");
    script.answer_next(failed(FailureKind::UnknownTable));
    assert_eq!(script.error_kind(), ErrorKind::Unknown);
}

#[test]
fn a_table_change_is_resent_only_if_it_was_declined() {
    for mode in [Mode::Frozen, Mode::Dead, Mode::Running] {
        let mut script = Script::new(3);
        script.submit(Request::CreateTable(&TableSpec::new("t")));
        script.answer_next(failed(FailureKind::Unavailable));
        let second = script.next();
        script.set_mode(second.node, mode);
        if mode == Mode::Running {
            script.answer(&second, failed(FailureKind::Unknown));
        }
        assert_eq!(script.error_kind(), ErrorKind::Unknown);
    }
}

#[test]
fn an_answer_that_does_not_fit_closes_the_link_and_counts_as_maybe_applied() {
    let mut script = Script::new(3);
    script.put();
    let first = script.answer_next(Answer::Absent);
    assert!(!script.connections.contains_key(&first.link));
    assert_eq!(script.next().stamp().0, Stamping::Repeated);
}

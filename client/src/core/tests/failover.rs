//! Dead, frozen and busy nodes.

use super::*;
use crate::core::TIMEOUT_MAX;

/// Which nodes serve these many gets, submitted together.
fn serving_nodes(script: &mut Script, count: usize) -> Vec<usize> {
    (0..count).for_each(|_| script.get(b"k"));
    let serve = |_| {
        let node = script.answer_next(Answer::Absent).node;
        assert_eq!(script.core.poll_completion(), Some(((), Ok(Output::Absent))));
        node
    };
    (0..count).map(serve).collect()
}

#[test]
fn a_read_leaves_a_killed_node_at_once_and_a_frozen_one_in_milliseconds() {
    for (mode, delay_max) in [(Mode::Dead, ms(2)), (Mode::Frozen, ms(25))] {
        let mut script = Script::new(3);
        script.get(b"k");
        let (first, start) = (script.next(), script.time);
        script.set_mode(first.node, mode);
        assert_ne!(script.answer_next(Answer::Absent).node, first.node);
        assert_eq!(script.result(), Ok(Output::Absent));
        assert!(script.time - start <= delay_max, "{mode:?} {:?}", script.time - start);
    }
}

#[test]
fn the_first_attempt_may_still_answer_and_the_second_is_then_ignored() {
    let mut script = Script::new(3);
    script.get(b"k");
    let first = script.next();
    script.set_mode(first.node, Mode::Frozen);
    let second = script.next();
    script.answer(&first, Answer::Absent);
    assert_eq!(script.result(), Ok(Output::Absent));

    // The next operation takes the same slot.
    script.get(b"k");
    script.answer(&second, failed(FailureKind::Invalid));
    assert!(script.core.poll_completion().is_none());
}

#[test]
fn a_lost_node_gets_nothing_until_it_answers_again() {
    for mode in [Mode::Frozen, Mode::Dead] {
        let mut script = Script::new(3);
        script.set_mode(1, mode);
        serving_nodes(&mut script, 30);
        for _ in 0..20 {
            script.pass(ms(500));
            let start = script.time;
            assert!(!serving_nodes(&mut script, 30).contains(&1));
            assert_eq!(script.time, start);
        }
        script.set_mode(1, Mode::Running);
        script.pass(ms(300));
        script.asked.clear();
        let mut later = (0..20).flat_map(|_| serving_nodes(&mut script, 30));
        assert!(later.any(|node| node == 1), "{mode:?}");
    }
}

#[test]
fn redials_back_off_however_many_requests_there_are() {
    let mut script = Script::new(3);
    script.set_mode(1, Mode::Dead);
    script.dials.clear();
    for _ in 0..2000 {
        serving_nodes(&mut script, 1);
        script.pass(ms(1));
    }
    assert!((12..35).contains(&script.dials.len()), "{}", script.dials.len());
}

#[test]
fn busy_nodes_that_answer_pings_get_only_a_few_extra_requests() {
    for (nodes, extra) in [(3, 8), (1, 0)] {
        let mut script = Script::new(nodes);
        (0..300).for_each(|_| script.get(b"k"));
        script.pass(ms(4000));
        assert_eq!(script.asked.len(), 300 + extra);
        assert!(script.core.poll_completion().is_none());
    }
}

#[test]
fn a_node_that_answers_only_pings_does_not_hold_requests_to_their_deadline() {
    let mut script = Script::new(3);
    (0..30).for_each(|_| script.get(b"k"));
    (0..30).for_each(|_| script.put());
    assert!(script.asked.iter().filter(|asked| asked.node == 1).count() > 8);
    while script.core.completions.len() < 60 {
        script.pass(ms(1));
        while let Some(asked) = script.asked.pop_front() {
            let is_get = matches!(asked.request.operation, Operation::Get { .. });
            if asked.node != 1 {
                script.answer(&asked, if is_get { Answer::Absent } else { Answer::Done });
            }
        }
    }
    assert!(script.core.completions.iter().all(|(_, result)| result.is_ok()));
    assert!(script.time < ms(500), "{:?}", script.time);
}

#[test]
fn a_large_value_on_its_way_out_or_in_is_not_silence() {
    let value = vec![7; 4 << 20];
    let mut script = Script::new(3);
    (0..3).for_each(|node| script.set_mode(node, Mode::Frozen));
    script.submit(Request::Put { key: b"k", value: &value, options: Default::default() });
    script.pass(ms(80));
    (0..3).for_each(|node| script.set_mode(node, Mode::Running));
    script.answer_next(Answer::Done);
    script.result().unwrap();

    script.get(b"k");
    let asked = script.next();
    script.set_mode(asked.node, Mode::Frozen);
    for piece in script.found(&asked, &value).chunks(16 << 10) {
        script.pass(ms(5));
        script.core.receive(script.now(), asked.link, piece);
    }
    assert!(matches!(script.result(), Ok(Output::Found(entry)) if entry.value == value));
}

#[test]
fn an_upload_over_a_slow_network_is_not_silence_until_it_stops() {
    let mut script = Script::new(3);
    script.socket_room = 0;
    let request = Request::Put { key: b"k", value: &[7; 4 << 20], options: Default::default() };
    script.core.submit(script.now(), request, TIMEOUT_MAX, ());
    let link = script.core.links[script.core.operations[0].attempts[0].link].id;
    for _ in 0..200 {
        script.socket_room = 16 << 10;
        script.write(link);
        script.pass(ms(50));
        assert_eq!(script.core.operations[0].attempts.len(), 1);
    }
    script.pass(ms(200));
    assert!(script.core.operations[0].attempts.len() > 1);
}

#[test]
fn a_pause_of_the_client_itself_blames_no_node() {
    let mut script = Script::new(3);
    script.get(b"k");
    script.next();
    script.time += ms(3000);
    script.core.tick(script.now());
    script.pass(ms(100));
    assert!(script.asked.is_empty());
}

#[test]
fn an_unreachable_cluster_is_refused_within_a_second_and_served_when_it_is_back() {
    for mut script in [Script::cold(3), Script::new(3)] {
        (0..3).for_each(|node| script.set_mode(node, Mode::Dead));
        script.put();
        let error = script.result().unwrap_err();
        assert!(error.kind() == ErrorKind::Refused && error.is_unreachable());
        assert!(error.to_string().contains("10.0.0.0:7400: connection refused"), "{error}");
        assert!(script.time < ms(1000));

        script.set_mode(0, Mode::Running);
        assert_eq!(serving_nodes(&mut script, 1), [0]);
    }
}

#[test]
fn a_node_that_is_back_serves_the_next_request_whatever_the_jitter() {
    let mut script = Script::new(1);
    for _ in 0..200 {
        script.set_mode(0, Mode::Dead);
        script.get(b"k");
        assert_eq!(script.error_kind(), ErrorKind::Refused);
        script.set_mode(0, Mode::Running);
        serving_nodes(&mut script, 1);
    }
}

#[test]
fn a_lone_node_that_stalls_is_waited_for() {
    for mut script in [Script::cold(1), Script::new(1)] {
        script.set_mode(0, Mode::Frozen);
        script.get(b"k");
        script.pass(ms(4000));
        script.set_mode(0, Mode::Running);
        script.answer_next(Answer::Absent);
        assert_eq!(script.result(), Ok(Output::Absent));
    }
}

#[test]
fn a_frozen_seed_does_not_hold_up_the_start() {
    let mut script = Script::cold(3);
    script.core = Core::new(Config::new(vec![address(0), address(1)], 1));
    script.set_mode(0, Mode::Frozen);
    serving_nodes(&mut script, 1);
    assert!(script.time <= ms(2), "{:?}", script.time);
}

#[test]
fn a_compaction_may_take_hours_at_one_ping_a_second() {
    let mut script = Script::new(3);
    script.core.submit(script.now(), Request::Compact(member(2).id), TIMEOUT_MAX, ());
    script.pass(Duration::from_secs(7200));
    assert!((7000..7300).contains(&script.describes), "{}", script.describes);
    assert_eq!(script.answer_next(Answer::Done).node, 2);
    assert_eq!(script.result(), Ok(Output::Done));
}

#[test]
fn a_flush_gives_up_on_a_lost_node_and_goes_to_no_other() {
    for mode in [Mode::Dead, Mode::Frozen] {
        let mut script = Script::new(3);
        script.set_mode(2, mode);
        script.core.submit(script.now(), Request::Flush(member(2).id), TIMEOUT_MAX, ());
        assert!(script.result().unwrap_err().is_unreachable());
        assert!(script.time < ms(7000));
    }
}

#[test]
fn a_description_that_is_unusable_is_not_routed_by() {
    let mut script = Script::cold(3);
    script.cluster.members.push(member(0));
    script.get(b"k");
    let error = script.result().unwrap_err().to_string();
    assert!(error.contains("a member twice") && script.core.cluster().is_none(), "{error}");
}

#[test]
fn a_refused_ping_leaves_a_write_to_its_own_answer() {
    let mut script = Script::new(1);
    script.refuses_pings = true;
    script.put();
    let (put, pings) = (script.next(), script.describes);
    script.pass_until(|script| script.describes > pings);
    assert!(script.connections.contains_key(&put.link));
    script.answer(&put, failed(FailureKind::Forbidden));
    assert_eq!(script.error_kind(), ErrorKind::Refused);
}

//! The task that does a core's I/O. Each turn it:
//!
//! 1. lets foreground tasks run until they stop, and then those that waited for the turn's end;
//! 2. queues one send for each socket that has bytes;
//! 3. enters the kernel, and sleeps there if no task of any class can run;
//! 4. hands out completions and due timers;
//! 5. gives background work its share, or all the time if the foreground has nothing to do.
//!
//! It suspends only while a background task is runnable, so glommio never has cause to park.

use std::cell::Cell;
use std::time::Duration;

use crate::Parts;
use crate::courtesy::Courtesy;
use crate::ring::Addressee;
use crate::thread::Pulse;

/// Newer kernels finish only about 20 deferred completions in one call, which would cut batches
/// short. A further call is made only if more are waiting.
const EXTRA_ENTERS_MAX: usize = 4;

pub(crate) async fn drive(parts: &Parts, pulse: &Pulse, finished: &Cell<bool>) {
    let Parts { ring, sockets, timers, scheduler, doorbell } = parts;
    let (mut completions, mut courtesy) = (Vec::new(), Courtesy::default());
    loop {
        let mut settled = scheduler.settle().await;
        if scheduler.before_io.pass() {
            settled = scheduler.settle().await;
        }
        settled &= !scheduler.before_io.is_awaited();
        sockets.start_sends();

        if finished.get() {
            ring.enter(Some(Duration::ZERO)).expect("io_uring_enter failed");
            return;
        }
        let idle = settled && !scheduler.after_io.is_awaited() && !scheduler.has_background_work();
        pulse.beat(idle);
        let patience = if idle { timers.patience() } else { Some(Duration::ZERO) };
        ring.enter(patience).expect("io_uring_enter failed");
        for _ in 0..EXTRA_ENTERS_MAX {
            ring.enter(Some(Duration::ZERO)).expect("io_uring_enter failed");
        }
        if idle {
            pulse.beat(false);
            // glommio charges the sleep to the foreground. Settling that account before any
            // background task wakes keeps the background from being owed the same again.
            glommio::executor().yield_task_queue_now().await;
        }

        scheduler.begin_turn();
        ring.take_completions(&mut completions);
        let has_news = !completions.is_empty() | timers.fire() | scheduler.after_io.pass();
        for completion in completions.drain(..) {
            match Addressee::of(&completion) {
                Addressee::Nobody => {}
                Addressee::Doorbell => doorbell.answer(ring, &completion),
                Addressee::Operation(index) => ring.complete(index, completion.result()),
                Addressee::Receive(index) => sockets.received(index, &completion),
                Addressee::Send(index) => sockets.sent(index, completion.result()),
            }
        }

        if scheduler.has_background_work() {
            if settled && !has_news {
                courtesy.offer_cpu(crate::timers::now, std::thread::yield_now);
                scheduler.after_background_poll.wait().await;
            } else {
                glommio::executor().yield_task_queue_now().await;
            }
        }
    }
}

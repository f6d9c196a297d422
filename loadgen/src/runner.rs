//! The event loop, which is the same for every protocol and stage. Each turn it:
//!
//! 1. serves every connection, if any one's timer has come;
//! 2. in an open loop, starts the requests that are due;
//! 3. sleeps until a socket has news or the next thing is due;
//! 4. hands each event to its driver and, in a closed loop, replaces the requests that ended.

use std::io;
use std::time::Duration;

use ringkv_client::core::Now;
use ringkv_client::system::Clocks;

use crate::Error;
use crate::answer::Answer;
use crate::checker::{Checker, Kind, Ticket};
use crate::driver::{Action, Driver};
use crate::freezes::Watch;
use crate::history::History;
use crate::layout::Layout;
use crate::mix::Request;
use crate::options::Options;
use crate::report::{Summary, Tally};
use crate::sockets::{Event, SocketId, Sockets};
use crate::stage::{Pace, Stage};
use crate::trace::Trace;

/// An open loop wakes to start requests no more often than this, to leave the CPU to servers that
/// share it. The wait counts toward their latency.
const PACING_INTERVAL_MIN: Duration = Duration::from_micros(100);
/// A closed loop's connection rests this long after an error, or it would spin on a dead server.
const REST: Duration = Duration::from_millis(10);
const SLEEP_MAX: Duration = Duration::from_millis(100);
/// So many requests are worth a system call of their own: the server can work on them while the
/// other connections' replies are checked.
const FLUSH_REQUESTS_MIN: usize = 16;

/// One of `--connections`.
struct Lane<D> {
    driver: D,
    /// By the driver's slot for the link.
    sockets: Vec<Option<SocketId>>,
    load: Load,
}

#[derive(Default)]
struct Load {
    in_flight: usize,
    rests_until: Duration,
}

/// Those that are told of each request of a stage.
#[derive(Default)]
pub(crate) struct Observers<'a> {
    pub(crate) trace: Option<&'a mut Trace>,
    pub(crate) watch: Option<&'a Watch>,
}

/// A stage under way.
struct Progress<'a> {
    stage: &'a mut Stage,
    start: Duration,
    tally: Tally,
    observers: Observers<'a>,
    in_flight: usize,
}

pub(crate) struct Runner<D: Driver> {
    pub(crate) clock: Clocks,
    lanes: Vec<Lane<D>>,
    /// Where an open loop's next request goes.
    next_lane: usize,
    sockets: Sockets<(usize, D::Link)>,
    checker: Checker,
    /// No lane needs serving before this.
    timer: Duration,
}

impl Progress<'_> {
    fn elapsed(&self, now: Now) -> Duration {
        now.monotonic - self.start
    }

    /// What a driver calls with each request that ends.
    fn ender(
        &mut self,
        now: Now,
        checker: &mut Checker,
        load: &mut Load,
    ) -> impl FnMut(Ticket, Answer<'_>) {
        let elapsed = self.elapsed(now);
        move |ticket, answer| {
            let finding = checker.end(ticket, answer);
            let in_freeze = self
                .observers
                .watch
                .map(|watch| watch.touched(self.start + ticket.due, now.monotonic));
            self.tally.record(elapsed, ticket, finding, in_freeze);
            self.stage.note_end(elapsed, ticket, finding.is_error());
            if let Some(trace) = &mut self.observers.trace {
                trace.record(
                    now.wall,
                    elapsed - ticket.due,
                    !finding.is_error(),
                    in_freeze == Some(true),
                );
            }
            self.in_flight -= 1;
            load.in_flight -= 1;
            if finding.is_error() {
                load.rests_until = now.monotonic + REST;
            }
        }
    }
}

impl<D: Driver> Runner<D> {
    pub(crate) fn new(options: &Options, drivers: impl Iterator<Item = D>) -> Result<Self, Error> {
        let clock = Clocks::start();
        let history = History::new(options.keys_written()).ok_or_else(|| {
            Error::Invalid("there is not enough memory for 16 bytes a key; lower --keys".into())
        })?;
        let first_version = clock.now().wall.0 * 1000;
        let lane = |driver| Lane { driver, sockets: Vec::new(), load: Load::default() };
        Ok(Self {
            clock,
            lanes: drivers.map(lane).collect(),
            next_lane: 0,
            sockets: Sockets::new().map_err(Error::NoRing)?,
            checker: Checker::new(history, first_version, options.value_size, Layout::of(options)),
            timer: Duration::ZERO,
        })
    }

    /// Returns once every request that the stage started has ended.
    pub(crate) fn run<'a>(
        &mut self,
        stage: &'a mut Stage,
        observers: Observers<'a>,
    ) -> io::Result<Summary> {
        // Freezes from before the stage are not its own.
        observers.watch.map(Watch::take);
        let (tally, start) = (Tally::default(), self.clock.now().monotonic);
        let mut progress = Progress { stage, start, tally, observers, in_flight: 0 };
        self.timer = start;
        loop {
            let now = self.clock.now();
            if self.timer <= now.monotonic {
                self.timer = Duration::MAX;
                for lane in 0..self.lanes.len() {
                    self.serve(now, lane, &mut progress)?;
                }
            }
            let next_due = self.start_due(now, &mut progress)?;
            let elapsed = progress.elapsed(now);
            if progress.in_flight == 0 && progress.stage.is_spent(elapsed) {
                let freezes = progress.observers.watch.map(Watch::take);
                return Ok(progress.tally.finish(progress.stage, elapsed, freezes));
            }

            let end = progress.stage.length().filter(|&end| end > elapsed);
            let wake = next_due.or(end).map_or(self.timer, |at| self.timer.min(start + at));
            self.sockets.wait(wake.saturating_sub(now.monotonic).min(SLEEP_MAX))?;
            self.take_events(&mut progress)?;
        }
    }

    /// Returns when to call again, if that does not depend on a request ending.
    fn start_due(&mut self, now: Now, progress: &mut Progress) -> io::Result<Option<Duration>> {
        let (elapsed, first_lane, mut started) = (progress.elapsed(now), self.next_lane, 0);
        // Past the end, one last call starts what is due. What finds no room then is never sent.
        let next_due = loop {
            let Pace::Open(schedule) = &mut progress.stage.pace else { break None };
            if progress.in_flight >= schedule.in_flight_max {
                break None;
            }
            let Some(due) = schedule.take_due(elapsed) else { break schedule.next_due() };
            self.start(now, due, self.next_lane, progress);
            self.next_lane = (self.next_lane + 1) % self.lanes.len();
            started += 1;
        };
        progress.stage.close_if_over(elapsed);
        for step in 0..self.lanes.len().min(started) {
            self.serve(now, (first_lane + step) % self.lanes.len(), progress)?;
        }
        Ok(next_due.map(|due| due.max(elapsed + PACING_INTERVAL_MIN)))
    }

    fn start(&mut self, now: Now, due: Duration, lane: usize, progress: &mut Progress) {
        let (ticket, value) = match progress.stage.next_request() {
            Request::Read(key) => (self.checker.begin_read(key, due), None),
            Request::Scan { key, rows } => (Ticket { key, due, kind: Kind::Scan(rows) }, None),
            Request::Write(key) => {
                let (ticket, value) = self.checker.begin_write(key, due);
                (ticket, Some(value))
            }
        };
        let lane = &mut self.lanes[lane];
        lane.driver.submit(now, ticket, value, progress.stage.level);
        lane.load.in_flight += 1;
        progress.in_flight += 1;
    }

    fn take_events(&mut self, progress: &mut Progress) -> io::Result<()> {
        while let Some(((index, link), event)) = self.sockets.next_event() {
            let (now, lane) = (self.clock.now(), &mut self.lanes[index]);
            match event {
                Event::Received(bytes) => {
                    let end = progress.ender(now, &mut self.checker, &mut lane.load);
                    lane.driver.receive(now, link, bytes, end);
                }
                Event::Failed(error) => lane.driver.failed(now, link, error),
                Event::Writable => lane.send(now, link, &mut self.sockets),
            }
            if self.serve(now, index, progress)? >= FLUSH_REQUESTS_MIN {
                self.sockets.flush()?;
            }
        }
        Ok(())
    }

    /// Brings one lane up to date. Returns how many requests that started.
    fn serve(&mut self, now: Now, index: usize, progress: &mut Progress) -> io::Result<usize> {
        let lane = &mut self.lanes[index];
        lane.driver.tick(now, progress.ender(now, &mut self.checker, &mut lane.load));

        let (elapsed, mut started) = (progress.elapsed(now), 0);
        if lane.load.rests_until > now.monotonic {
            self.timer = self.timer.min(lane.load.rests_until);
        } else if let Pace::Closed { pipeline } = progress.stage.pace {
            while self.lanes[index].load.in_flight < pipeline && !progress.stage.is_spent(elapsed) {
                self.start(now, elapsed, index, progress);
                started += 1;
            }
        }

        let lane = &mut self.lanes[index];
        while let Some(action) = lane.driver.poll_action() {
            match action {
                Action::Connect(link, address) => {
                    let socket = self.sockets.connect(address, (index, link)).map_err(no_socket)?;
                    *lane.socket(link) = Some(socket);
                }
                Action::Send(link) => lane.send(now, link, &mut self.sockets),
                Action::Close(link) => {
                    self.sockets.close(lane.socket(link).take().expect("it was dialled"));
                }
            }
        }
        self.timer = self.timer.min(lane.driver.next_timer().unwrap_or(Duration::MAX));
        Ok(started)
    }
}

impl<D: Driver> Lane<D> {
    fn socket(&mut self, link: D::Link) -> &mut Option<SocketId> {
        self.sockets.resize(self.sockets.len().max(D::slot(link) + 1), None);
        &mut self.sockets[D::slot(link)]
    }

    fn send(&mut self, now: Now, link: D::Link, sockets: &mut Sockets<(usize, D::Link)>) {
        let socket = self.socket(link).expect("it was dialled");
        sockets.send(socket, |out| self.driver.take_unsent(now, link, out));
    }
}

fn no_socket(error: io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot open a socket: {error}; lower --connections or raise ulimit -n"
    ))
}

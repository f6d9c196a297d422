//! The one source of chance in a world.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// Clones draw from the same sequence.
#[derive(Clone, Debug)]
pub struct Random(Rc<RefCell<Xoshiro256PlusPlus>>);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Rc::new(RefCell::new(Xoshiro256PlusPlus::seed_from_u64(seed))))
    }

    pub fn bits(&self) -> u64 {
        self.0.borrow_mut().random()
    }

    pub fn within(&self, range: RangeInclusive<usize>) -> usize {
        self.0.borrow_mut().random_range(range)
    }

    pub fn one_in(&self, times: usize) -> bool {
        self.within(1..=times) == 1
    }

    pub fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.within(0..=choices.len() - 1)]
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Duration {
        let nanos = range.start().as_nanos() as u64..=range.end().as_nanos() as u64;
        Duration::from_nanos(self.0.borrow_mut().random_range(nanos))
    }
}

//! What many seeds did together.

use std::fmt;

use crate::{Path, Run};

#[derive(Default)]
pub struct Tally {
    pub seeds: u64,
    operations: usize,
    successes: usize,
    paths: crate::paths::Counts,
}

impl Tally {
    pub fn add(&mut self, run: &Run) {
        self.seeds += 1;
        self.operations += run.history.operations().len();
        self.successes += run.history.successes();
        for (&path, count) in &run.path_counts {
            *self.paths.entry(path).or_default() += count;
        }
    }

    /// Seeds that pass prove little unless they got work done and reached every rare path.
    pub fn verdict(&self) -> Result<(), String> {
        match Path::ALL.iter().find(|path| self.paths.get(path).is_none_or(|&count| count == 0)) {
            Some(path) => Err(format!("no seed reached {path:?}")),
            None if self.successes <= self.operations / 2 => Err("most operations failed".into()),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seeds, operations, successes, paths } = self;
        write!(f, "{seeds} seeds, {operations} operations, {successes} done\n{paths:?}")
    }
}

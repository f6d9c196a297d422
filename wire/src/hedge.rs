//! How often a client or a coordinator may ask twice for one thing.

/// In answers: where hedges do not help, they add at most one request in this many.
const COST: u32 = 20;
const MOST: u32 = 8 * COST;

/// A second request gets around one slow party, but adds to the load if all are slow, and one late
/// answer does not tell which is the case. So hedges spend from a small budget, which those that help
/// pay back and other answers refill slowly. It starts full.
#[derive(Debug, Default)]
pub struct HedgeBudget {
    spent: u32,
}

impl HedgeBudget {
    pub fn allows_one(&self) -> bool {
        self.spent + COST <= MOST
    }

    pub fn spend(&mut self) {
        self.spent += COST;
    }

    /// Follows an answer that is not a failure. `has_helped` says that a hedge got around a slow party.
    #[inline]
    pub fn refill(&mut self, has_helped: bool) {
        self.spent = self.spent.saturating_sub(if has_helped { 2 * COST } else { 1 });
    }
}

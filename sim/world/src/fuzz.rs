//! Seeded mutation of valid inputs. `RINGKV_FUZZ_ROUNDS` sets the inputs for each decoder.

use crate::Random;

const ROUNDS_USUAL: u64 = 20_000;

/// Feeds mutations of a valid input to `accepts`, which must not panic. The fuzzing only counts if
/// it sees inputs on both sides of the decoder's line.
pub fn fuzz(valid: &[u8], accepts: impl Fn(&[u8]) -> bool) {
    assert!(accepts(valid));
    let rounds =
        std::env::var("RINGKV_FUZZ_ROUNDS").map_or(ROUNDS_USUAL, |text| text.parse().unwrap());
    let accepted = (0..rounds).filter(|&seed| accepts(&mutate(valid, &Random::new(seed)))).count();
    assert!((1..rounds).contains(&(accepted as u64)), "{accepted} of {rounds} were accepted");
}

/// Cuts, doubles, overwrites or flips one to four short stretches.
pub fn mutate(valid: &[u8], random: &Random) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..random.within(1..=4) {
        let at = random.within(0..=bytes.len());
        let range = at..bytes.len().min(at + random.within(1..=8));
        match random.within(0..=5) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(range)),
            2 => drop(bytes.splice(at..at, bytes[range].to_vec())),
            3 => bytes[range].fill(*random.pick(&[0, 0x7f, 0xff])),
            4 => bytes[range].fill_with(|| random.bits() as u8),
            _ => {
                bytes[range].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.within(0..=7))
            }
        }
    }
    bytes
}

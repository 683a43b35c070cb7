//! Fuzz targets for the parsers that Sortie has of its own. None of this is shipped.
//!
//! An input is a list of [`Choices`](choices::Choices). They pick something valid, made by the project's encoders, then
//! damage it, and then mostly repair its checksums. The tests run a few seeded inputs, and `tests/fuzz` has libFuzzer
//! search for more.

mod batches;
mod choices;
mod compression;
mod files;
mod fixture;
mod limits;
mod peers;
mod requests;
#[cfg(test)]
mod tests;

use sortie_sim::Rng;

use crate::choices::Choices;

pub static TARGETS: [&Target; 5] =
    [&requests::TARGET, &batches::TARGET, &compression::TARGET, &peers::TARGET, &files::TARGET];

pub struct Target {
    pub name: &'static str,
    /// The most that one input may have allocated at a time.
    memory: usize,
    /// Inputs that choose no damage. Bytes that are added to one make the further choices.
    seeds: fn() -> Vec<Vec<u8>>,
    run: fn(&mut Choices) -> Outcome,
}

/// What the parser made of an input. Either is fine: a failure is a panic, or an excess of memory or time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accepted,
    Refused,
}

impl Outcome {
    fn of(accepted: bool) -> Self {
        if accepted { Self::Accepted } else { Self::Refused }
    }
}

impl Target {
    pub fn run(&self, input: &[u8]) -> Outcome {
        limits::within(self.memory, || (self.run)(&mut Choices::new(input)))
    }

    pub fn seeds(&self) -> Vec<Vec<u8>> {
        (self.seeds)()
    }

    /// The seeds in turn and without end, each with random further choices.
    pub fn variations(&self, seed: u64) -> impl Iterator<Item = Vec<u8>> + use<> {
        let (mut rng, mut seeds) = (Rng::with_seed(seed), self.seeds());
        rng.shuffle(&mut seeds);
        seeds.into_iter().cycle().map(move |mut input| {
            // A zero is the plain choice, and an input gets further if some of its choices are plain.
            let plain = rng.u8(..200);
            input.extend((0..rng.usize(8..1000)).map(|_| if rng.u8(..) < plain { 0 } else { rng.u8(..) }));
            input
        })
    }
}

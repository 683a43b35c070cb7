//! libFuzzer's way into a target. `tests/fuzz` builds and runs it.
#![no_main]
#![expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "libFuzzer works with real files")]

use std::sync::LazyLock;
use std::{env, fs};

use sortie_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let (name, names) = (env::var("SORTIE_FUZZ_TARGET").unwrap_or_default(), TARGETS.map(|target| target.name));
    TARGETS.into_iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("there is no target {name:?}; there are {}", names.join(", "));
        std::process::exit(2)
    })
});

fn write_seeds() {
    let seeds = TARGET.seeds();
    let Ok(corpus) = env::var("SORTIE_FUZZ_CORPUS") else { return };
    let variations = TARGET.variations(0).take(2 * seeds.len());
    for (number, input) in seeds.into_iter().chain(variations).enumerate() {
        fs::write(format!("{corpus}/seed-{number}"), input).expect("the corpus is a directory");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    TARGET.run(input);
});

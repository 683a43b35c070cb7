use std::thread;

use crate::choices::Choices;
use crate::fixture::FIXTURE;
use crate::{Outcome, Target};

/// The seeds must be accepted. Of their variations some must be, and some not, or the target has lost its reach.
fn run_briefly(target: &Target, variations: usize) {
    for input in target.seeds() {
        let _hint = Hint(target, &input);
        assert_eq!(target.run(&input), Outcome::Accepted);
    }
    for seed in sortie_sim::seeds(1) {
        let outcomes = target.variations(seed).take(variations).map(|input| {
            let _hint = Hint(target, &input);
            target.run(&input)
        });
        let outcomes = Vec::from_iter(outcomes);
        assert!(outcomes.contains(&Outcome::Accepted) && outcomes.contains(&Outcome::Refused));
    }
}

struct Hint<'a>(&'a Target, &'a [u8]);

impl Drop for Hint<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{} failed on the input {}", self.0.name, self.1.escape_ascii());
        }
    }
}

#[test]
fn requests() {
    run_briefly(&crate::requests::TARGET, 40);
}

#[test]
fn batches() {
    run_briefly(&crate::batches::TARGET, 2000);
}

#[test]
fn compression() {
    run_briefly(&crate::compression::TARGET, 1000);
}

#[test]
fn peers() {
    run_briefly(&crate::peers::TARGET, 2000);
}

#[test]
fn files() {
    run_briefly(&crate::files::TARGET, 40);
}

#[test]
fn every_kind_of_file_is_there_and_is_forged_with_the_right_checksums() {
    for kind in ["manifest", "journal", "identity", "raft/log", "raft/snapshot", ".log", ".idx", ".txn"] {
        assert!(FIXTURE.crashed.keys().any(|path| path.ends_with(kind)), "there is no {kind}");
    }
    for (path, file) in &FIXTURE.crashed {
        let mut forged = file.clone();
        crate::files::forge::forge(path, &mut forged, &mut Choices::new(&[]));
        assert!(forged == *file, "{path} is not as its forger expects");
    }
}

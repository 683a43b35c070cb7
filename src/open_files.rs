//! The process's limit on open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual soft limit of 1,024 is too few for many connections and segments. Returns the new limit, if there is one.
pub fn raise_limit() -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS calls its hard limit infinite, and then refuses more than 10,240.
    let mut higher = [maximum, Some(10_240)].into_iter().filter(|limit| limit.is_none() || *limit > current);
    if current.is_some() {
        higher.any(|current| setrlimit(Resource::Nofile, Rlimit { current, maximum }).is_ok());
    }
    getrlimit(Resource::Nofile).current
}

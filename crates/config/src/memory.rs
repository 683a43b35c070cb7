//! How the memory for data in flight is shared out.

use crate::Settings;

pub(crate) const LEAST: usize = 32 << 20;
const MOST_BY_DEFAULT: u64 = 1 << 30;

/// In bytes. Each use has its own share, so that none can starve another into deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryShares {
    pub total: usize,
    pub requests: usize,
    /// One request at a time may be read on top of the others.
    pub largest_request: usize,
    pub tails: usize,
    /// Also fetch sessions, and requests that wait.
    pub replies: usize,
    pub decompression: usize,
    /// Not a part of the total, but kept in proportion to it.
    pub cleaner_map: usize,
}

impl Settings {
    pub fn memory_shares(&self) -> MemoryShares {
        let total = match self.inflight_memory_bytes {
            0 => {
                (self.memory_limit.map_or(MOST_BY_DEFAULT, |limit| MOST_BY_DEFAULT.min(limit / 2)) as usize).max(LEAST)
            }
            chosen => chosen,
        };
        let eighth = total / 8;
        MemoryShares {
            total,
            requests: eighth,
            largest_request: self.socket_request_max_bytes.min(2 * eighth),
            tails: eighth,
            replies: 3 * eighth,
            decompression: eighth,
            cleaner_map: self.cleaner_map_bytes.min(2 * eighth),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_follows_the_container_and_the_shares_fit_in_the_total() {
        for (limit, chosen, total) in [(0, 0, 1024), (64 << 10, 0, 1024), (512, 0, 256), (20, 0, 32), (512, 400, 400)] {
            let memory_limit = (limit > 0).then_some(limit << 20);
            let settings = Settings { memory_limit, inflight_memory_bytes: chosen << 20, ..Settings::default() };
            let MemoryShares { requests, largest_request, tails, replies, decompression, cleaner_map, .. } =
                settings.memory_shares();
            assert_eq!(settings.memory_shares().total, total << 20);
            assert!(requests + largest_request + tails + replies + decompression <= total << 20);
            assert_eq!(cleaner_map >> 20, (total / 4).min(128));
        }
    }
}

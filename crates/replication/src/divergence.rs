//! Whether a follower's log is a prefix of its leader's, judged by leader epochs and never by the high watermark (R1).

use sortie_protocol::{LeaderEpoch, Offset};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The follower can go on from its end.
    Prefix,
    /// The leader's `epoch` ends at `end`. The follower cuts to the smaller of that and its own end of that epoch, and
    /// asks again: it may take several turns to find the last epoch that both have (R2).
    Diverged { epoch: LeaderEpoch, end: Offset },
    /// The follower has nothing that the leader can vouch for, and begins again at the leader's start.
    Restart,
}

/// `end_of` gives the leader's largest epoch that is at most the one asked for, and the offset at which it ends.
pub fn compare(
    follower_end: Offset,
    follower_epoch: Option<LeaderEpoch>,
    leader_start: Offset,
    end_of: impl FnOnce(LeaderEpoch) -> (Option<LeaderEpoch>, Offset),
) -> Verdict {
    match follower_epoch.map(end_of) {
        None if follower_end == leader_start => Verdict::Prefix,
        None | Some((None, _)) => Verdict::Restart,
        Some(_) if follower_end < leader_start => Verdict::Restart,
        Some((epoch, end)) if epoch == follower_epoch && follower_end <= end => Verdict::Prefix,
        Some((Some(epoch), end)) => Verdict::Diverged { epoch, end },
    }
}

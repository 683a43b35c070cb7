//! A leader's dealings with its followers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use smallvec::SmallVec;
use sortie_protocol::{ApiError, LeaderEpoch, Offset};
use sortie_replication::{Cleaned, Proposal, Verdict, compare};
use sortie_storage::{LogGuard, Mark, Read, Records};

use super::{Leading, Partition, Role, State, not_leader};
use crate::session::{Cleaning, Link, Piece, Position, ToFollower};

/// The most that is sent of one partition before the next has its turn.
const PIECE_BYTES: usize = 1 << 20;
const CONFIRM_WITHIN: Duration = Duration::from_secs(5);
/// How long followers have to confirm our leadership before the controller is asked instead.
const FOLLOWERS_WITHIN: Duration = Duration::from_millis(100);

/// How far one follower has been sent one partition.
pub(crate) struct Subscription {
    pub slot: u64,
    pub epoch: LeaderEpoch,
    pub next: Offset,
    /// The high watermark and start that it was last sent.
    pub told: (Offset, Offset),
    pub told_cleaning: Cleaning,
}

/// What there is to send.
pub(crate) enum Feed {
    /// The session's inbox gets the slot when that changes.
    Nothing,
    /// `watching` if that is all for now, as with `Nothing`.
    Records {
        message: ToFollower,
        records: Records,
        watching: bool,
    },
    OnDisk(Read),
    /// The subscription is over. With no message, the follower will learn why from the metadata.
    End(Option<ToFollower>),
}

impl Leading {
    fn is_linked(&self, link: &Arc<Link>) -> bool {
        self.links.iter().any(|known| Arc::ptr_eq(known, link))
    }
}

impl Partition {
    fn leading_in(state: &mut State, epoch: LeaderEpoch) -> Option<&mut Leading> {
        match &mut state.role {
            Role::Leader(leading) if state.epoch == epoch => Some(leading),
            _ => None,
        }
    }

    /// Whether the metadata has reached that leader epoch here.
    pub(crate) fn knows_epoch(&self, epoch: LeaderEpoch) -> bool {
        self.state.lock().epoch >= epoch
    }

    /// Takes a follower on if its log is a prefix of ours. Otherwise nothing that it says counts (R3), and the error
    /// is what to tell it, if anything.
    pub(crate) fn subscribe(
        self: &Arc<Self>,
        link: &Arc<Link>,
        slot: u64,
        position: Position,
    ) -> Result<Subscription, Option<ToFollower>> {
        {
            let state = &mut *self.state.lock();
            let leading = Self::leading_in(state, position.epoch)
                .filter(|leading| leading.decisions.has_follower(link.follower))
                .ok_or(None)?;
            let mut log = self.log.lock();
            match compare(position.end, position.last_epoch, log.start(), |epoch| log.end_of_epoch(epoch)) {
                Verdict::Prefix => {}
                Verdict::Diverged { epoch, end } => return Err(Some(ToFollower::Diverged { slot, epoch, end })),
                Verdict::Restart => return Err(Some(restart(slot, &log))),
            }
            leading.links.retain(|known| known.follower != link.follower);
            leading.links.push(link.clone());
            // Under the same lock, so that what an earlier process had stored is never taken for this one's (R10).
            leading.decisions.follower_stored(link.follower, None);
            if leading.decisions.note_cleaned(link.follower, position.cleaned) {
                leading.publish_cleaning(&mut log);
            }
        }
        self.follower_stored(link, position.epoch, Some(position.stored));
        let (told, told_cleaning) = Default::default();
        Ok(Subscription { slot, epoch: position.epoch, next: position.end, told, told_cleaning })
    }

    pub(crate) fn follower_cleaned(self: &Arc<Self>, link: &Arc<Link>, epoch: LeaderEpoch, cleaned: Cleaned) {
        let state = &mut *self.state.lock();
        let Some(leading) = Self::leading_in(state, epoch).filter(|leading| leading.is_linked(link)) else { return };
        leading.decisions.note_cleaned(link.follower, cleaned);
        leading.publish_cleaning(&mut self.log.lock());
        self.consider_addition(leading);
    }

    /// `None` ends the subscription.
    pub(crate) fn follower_stored(self: &Arc<Self>, link: &Arc<Link>, epoch: LeaderEpoch, stored: Option<Offset>) {
        let State { policy, role: Role::Leader(leading), epoch: current, .. } = &mut *self.state.lock() else { return };
        if *current != epoch || !leading.is_linked(link) {
            return;
        }
        if stored.is_none() {
            leading.links.retain(|known| !Arc::ptr_eq(known, link));
        }
        let before = leading.decisions.high_watermark();
        leading.decisions.follower_stored(link.follower, stored);
        if leading.decisions.high_watermark() > before {
            self.publish(leading, policy, &mut self.log.lock());
        }
        self.consider_addition(leading);
    }

    pub(super) fn consider_addition(self: &Arc<Self>, leading: &mut Leading) {
        let eligible = |id| {
            let link = leading.links.iter().find(|link| link.follower == id)?;
            let image = self.node.image.borrow();
            image
                .broker(id)
                .filter(|broker| broker.is_active() && broker.epoch == link.epoch)
                .map(|broker| broker.epoch)
        };
        if leading.decisions.propose_addition(eligible) {
            self.node.proposals.submit(self.clone());
        }
    }

    /// Call this at a steady pace. A follower may be `patience` calls behind.
    pub(crate) fn review(self: &Arc<Self>, patience: u32) {
        let Role::Leader(leading) = &mut self.state.lock().role else { return };
        if !leading.decisions.has_followers() {
            return;
        }
        let mut log = self.log.lock();
        leading.adopt_start(&mut log);
        if leading.decisions.review(log.end(), patience) {
            self.node.proposals.submit(self.clone());
        }
        self.consider_addition(leading);
        // Followers hear of the high watermark along with records, or else now.
        let news = (log.high_watermark(), log.start());
        if std::mem::replace(&mut leading.announced, news) != news {
            leading.senders.fire();
        }
    }

    /// Has everyone who waits look again at whether this node leads.
    pub(crate) fn wake_all(&self) {
        if let Role::Leader(leading) = &mut self.state.lock().role {
            leading.wake_all();
        }
    }

    pub(crate) fn proposal(&self) -> Option<Proposal> {
        match &self.state.lock().role {
            Role::Leader(leading) => leading.decisions.proposal().cloned(),
            _ => None,
        }
    }

    /// `from_disk` holds the records that the last `Feed::OnDisk` asked for.
    pub(crate) fn feed(&self, link: &Link, subscription: &mut Subscription, from_disk: Option<Records>) -> Feed {
        let Subscription { slot, epoch, next: from, told, told_cleaning } = *subscription;
        let state = &mut *self.state.lock();
        let Some(leading) = Self::leading_in(state, epoch) else { return Feed::End(None) };
        let log = self.log.lock();
        if from < log.start() {
            return Feed::End(Some(restart(slot, &log)));
        }
        let read = Read { from, below: log.end(), max_bytes: PIECE_BYTES, oversized: true };
        let Some(records) = from_disk.or_else(|| log.read_tail(read)) else { return Feed::OnDisk(read) };
        let watching = records.next >= log.end();
        if watching {
            leading.senders.add(&link.inbox, slot);
        }
        let (high_watermark, start) = (log.high_watermark(), log.start());
        (subscription.next, subscription.told) = (records.next, (high_watermark, start));
        subscription.told_cleaning = Cleaning { goal: log.goal(), forgotten: log.producers().forgotten() };
        let cleaning = Some(subscription.told_cleaning).filter(|&cleaning| cleaning != told_cleaning);
        if records.size == 0 && told == subscription.told && cleaning.is_none() {
            return Feed::Nothing;
        }
        let marks: SmallVec<[Mark; 1]> = log.marks_between(from, records.next).into();
        let piece = Piece { from, high_watermark, start, marks, cleaning };
        let message = ToFollower::Records { slot, piece, size: records.size };
        Feed::Records { message, records, watching }
    }

    pub(crate) async fn read_for_follower(&self, read: Read) -> io::Result<Records> {
        self.log.read(read).await
    }

    /// Succeeds only if no other node had begun to lead when it was called (R14). Only the followers that the
    /// controller can elect need to be asked, and each answers that it still follows us.
    pub async fn confirm_leadership(&self, epoch: LeaderEpoch) -> Result<(), ApiError> {
        let Partition { node, .. } = self;
        let electable = || {
            let state = &mut *self.state.lock();
            let leading = self.leading(state, Some(epoch)).map_err(|_| not_leader())?;
            let link_of = |id| leading.links.iter().find(|link| link.follower == id).cloned();
            let links: Option<Vec<_>> = leading.decisions.electable_followers().map(link_of).collect();
            // Below the minimum, replicas that no longer follow us can be elected too.
            Ok::<_, ApiError>(links.filter(|_| leading.decisions.has_min_insync()))
        };
        let confirm = async {
            while let Some(links) = electable()? {
                let answered =
                    node.host.timeout(FOLLOWERS_WITHIN, join_all(links.iter().map(|link| link.round_trip()))).await;
                let same =
                    |now: Vec<Arc<Link>>| now.iter().all(|link| links.iter().any(|asked| Arc::ptr_eq(asked, link)));
                if answered.is_err() {
                    break;
                } else if electable()?.is_some_and(same) {
                    return Ok(());
                }
            }
            // The controller knows as well, at the cost of a round through its quorum.
            let image = node.cluster.catch_up().await.map_err(|_| not_leader())?;
            node.reach(&image).await;
            electable().map(drop)
        };
        node.host.timeout(CONFIRM_WITHIN, confirm).await.unwrap_or_else(|_| Err(not_leader()))
    }
}

fn restart(slot: u64, log: &LogGuard) -> ToFollower {
    ToFollower::Restart { slot, beginning: Box::new(log.beginning_at(log.start())) }
}

//! Members of both protocols come and go, lose answers and are slow to let go, while topics change and coordinators fail.

use std::collections::BTreeMap;

use fastrand::Rng;
use sortie_config::Migration;

use super::migration::guest;
use super::*;

/// A client as the protocol would have it.
#[derive(Default)]
struct Client {
    id: String,
    instance: Option<String>,
    is_guest: bool,
    topics: Vec<&'static str>,
    pattern: &'static str,
    epoch: i32,
    assigned: BTreeSet<PartitionId>,
    /// What it reads: that, and what it has not got round to giving up.
    owned: BTreeSet<PartitionId>,
    /// The coordinator may not know all of this.
    has_news: bool,
}

impl Client {
    fn who(&self) -> Identity<'_> {
        Identity { member_id: &self.id, instance_id: self.instance.as_deref() }
    }

    fn report(&mut self, bench: &mut Bench, is_answered: bool) {
        if self.is_guest {
            return self.report_as_guest(bench, is_answered);
        }
        let mut beat = Beat { who: self.who(), ..idle("", self.epoch) };
        if self.has_news {
            (beat.topics, beat.pattern) = (Some(self.topics.clone()), Some(self.pattern));
            (beat.owned, beat.rebalance_timeout) = (Some(self.owned.clone()), Some(Duration::from_secs(3600)));
        }
        match bench.beat(beat) {
            Ok(standing) if is_answered => {
                (self.epoch, self.has_news) = (standing.epoch, false);
                standing.assignment.into_iter().for_each(|assignment| self.accept(assignment));
            }
            Ok(_) => self.has_news = true,
            Err(error) => {
                // It takes a lost answer, and a partition that it should not have.
                assert!(error == FencedMemberEpoch && self.has_news, "{error}");
                (self.epoch, self.assigned, self.owned) = Default::default();
            }
        }
    }

    fn report_as_guest(&mut self, bench: &mut Bench, is_answered: bool) {
        if !self.has_news && bench.heartbeat(&self.id, self.epoch).is_ok() {
            return;
        }
        let owned = Vec::from_iter(self.owned.iter().map(|it| it.index));
        let join = Join {
            session_timeout: Duration::from_secs(45),
            rebalance_timeout: Duration::from_secs(3600),
            ..guest(if self.epoch == 0 { "" } else { &self.id }, &owned)
        };
        Generation { member_id: self.id, number: self.epoch, .. } = joined(bench.join(join).unwrap());
        let assignment = bench.synced(&self.id, self.epoch).unwrap();
        self.has_news = !is_answered;
        if is_answered {
            self.accept(assignment.into_iter().map(|index| PartitionId { topic: TOPIC, index }).collect());
        }
    }

    fn accept(&mut self, assignment: Vec<PartitionId>) {
        self.assigned = assignment.into_iter().collect();
        self.owned.extend(&self.assigned);
    }

    fn let_go(&mut self) {
        self.has_news |= self.owned != self.assigned;
        self.owned.clone_from(&self.assigned);
    }

    fn resubscribe(&mut self, rng: &mut Rng) {
        if !self.is_guest {
            self.topics = ["t", "u", "v1"].into_iter().filter(|_| rng.bool()).collect();
            self.pattern = ["", "", "v.", "[uv].*"][rng.usize(0..4)];
            self.has_news = true;
        }
    }

    fn wants(&self, topic: &str) -> bool {
        self.topics.contains(&topic) || crate::Pattern::new(self.pattern).unwrap().matches(topic)
    }
}

impl Bench {
    /// Loads the log with any of its superseded records missing, and any key that was deleted.
    fn fail_over_after_compaction(&mut self, rng: &mut Rng) {
        let (records, before) = (self.records(), self.group());
        let last = BTreeMap::from_iter(records.iter().enumerate().map(|(offset, (key, _))| (key, offset)));
        let is_gone = BTreeMap::from_iter(last.iter().map(|(key, &at)| (key, records[at].1.is_none() && rng.bool())));
        self.machine = self.blank();
        for (offset, (key, value)) in records.iter().enumerate() {
            if !is_gone[&key] && (last[key] == offset || rng.u8(0..4) == 0) {
                self.machine.replay(key, value.as_deref()).unwrap();
            }
        }
        self.step(GroupMachine::resume);
        assert_eq!(self.group(), before);
    }

    fn change_topics(&mut self, rng: &mut Rng) {
        let name = ["u", "v1", "v2"][rng.usize(0..3)];
        let known = self.image.lock().topic_named(name).map(|topic| topic.id);
        match known {
            None => _ = self.create(name, rng.usize(1..6)),
            Some(id) if rng.bool() => self.alter(metadata::Record::AddPartitions(id, vec![partition()])),
            Some(id) => self.alter(metadata::Record::DeleteTopic(id)),
        }
    }
}

fn assert_one_owner(clients: &[Client], seed: u64) {
    let mut seen = BTreeSet::new();
    assert!(clients.iter().flat_map(|client| &client.owned).all(|it| seen.insert(it)), "two owners, seed {seed}");
}

#[test]
fn no_partition_has_two_owners_and_all_find_one_in_the_end() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut bench = Bench::with(Settings {
            consumer_assignment_interval: Duration::from_millis(rng.u64(0..2) * 300),
            consumer_assignors: vec![if seed % 3 == 0 { "range" } else { "uniform" }.into()],
            consumer_migration: Migration::Upgrade,
            ..Settings::default()
        });
        bench.create("t", 7);
        // The first stays throughout, so that the group never passes to the classic protocol.
        let mut clients = vec![Client { id: "first".into(), topics: vec!["t"], has_news: true, ..Client::default() }];
        clients[0].report(&mut bench, true);
        for step in 0..300 {
            bench.pass_to(bench.now + Duration::from_millis(rng.u64(0..50)));
            let (id, pick) = (format!("m{step}"), rng.usize(0..clients.len()));
            match rng.u8(0..40) {
                0..3 => {
                    let (is_guest, is_static) = (rng.u8(0..4) == 0, rng.bool());
                    let instance = (is_static && !is_guest).then(|| format!("i{step}"));
                    let mut client =
                        Client { id, instance, is_guest, topics: vec!["t"], has_news: true, ..Client::default() };
                    client.resubscribe(&mut rng);
                    client.report(&mut bench, rng.bool());
                    clients.push(client);
                }
                3 if pick > 0 => _ = bench.leave(&[clients.remove(pick).who()]),
                4 if pick > 0 => _ = clients.remove(pick),
                5 | 6 if clients[pick].instance.is_some() => {
                    let old = clients.remove(pick);
                    bench.beat(Beat { who: old.who(), ..idle("", -2) }).unwrap();
                    let (assigned, owned) = Default::default();
                    clients.push(Client { id, epoch: 0, has_news: true, assigned, owned, ..old });
                    clients.last_mut().unwrap().report(&mut bench, rng.bool());
                }
                7 => clients[pick].resubscribe(&mut rng),
                8 => bench.change_topics(&mut rng),
                9 => bench.fail_over_after_compaction(&mut rng),
                10..18 => clients[pick].let_go(),
                _ => clients[pick].report(&mut bench, rng.u8(0..8) > 0),
            }
            assert_one_owner(&clients, seed);
        }

        for _ in 0..20 {
            bench.advance(3);
            for pick in 0..clients.len() {
                clients[pick].let_go();
                clients[pick].report(&mut bench, true);
                assert_one_owner(&clients, seed);
            }
        }
        assert_eq!((bench.group().state, bench.group().members.len()), (State::Stable, clients.len()), "seed {seed}");
        let image = bench.image.lock().clone();
        for topic in image.topics() {
            let readers = Vec::from_iter(clients.iter().filter(|client| client.wants(&topic.name)));
            let is_read = |id| readers.iter().any(|client| client.owned.contains(&id));
            assert!(readers.is_empty() || topic.partitions_with_ids().all(|(id, _)| is_read(id)), "seed {seed}");
        }
        assert!(clients.iter().flat_map(|client| &client.owned).all(|&id| image.partition(id).is_some()));
        bench.fail_over_after_compaction(&mut rng);
        let written = bench.records().len();
        clients.iter_mut().for_each(|client| client.report(&mut bench, true));
        assert_eq!(bench.records().len(), written, "a settled group writes nothing, seed {seed}");
    }
}

//! Building an image from a log with gaps.

use crate::{Image, Record};

impl Image {
    /// Applies the record unless it names something that came in a record that was lost.
    pub fn apply_what_fits(&mut self, record: &Record) {
        let fits = match record {
            Record::Found(_) => self.founding().is_none(),
            Record::SetBrokerState(id, _) => self.broker(*id).is_some(),
            Record::CreateTopic(topic) => {
                // Its namesake's deletion was lost.
                if let Some(old) = self.topic_named_like(&topic.name).map(|old| old.id) {
                    self.apply(&Record::DeleteTopic(old));
                }
                self.topic(topic.id).is_none()
            }
            Record::DeleteTopic(id) | Record::AddPartitions(id, _) | Record::SetTopicSettings(id, _) => {
                self.topic(*id).is_some()
            }
            Record::SetPartition(id, _) => self.partition(*id).is_some(),
            Record::Register(_) | Record::IssueProducerIds(_) | Record::SetConfigs(..) => true,
        };
        if fits {
            self.apply(record);
        }
    }
}

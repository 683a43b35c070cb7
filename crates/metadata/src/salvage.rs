//! Building an image from a log with gaps.

use crate::{Image, Record};

impl Image {
    /// Applies the record unless it is impossible, or names something that came in a record that was lost.
    pub fn apply_what_fits(&mut self, record: &Record) {
        match record {
            Record::Found(_) if self.founding().is_some() => return,
            // Its namesake's deletion was lost.
            Record::CreateTopic(topic) => {
                if let Some(old) = self.topic_named_like(&topic.name).map(|old| old.id) {
                    self.apply(&Record::DeleteTopic(old));
                }
            }
            _ => {}
        }
        if self.admits(record) {
            self.apply(record);
        }
    }
}

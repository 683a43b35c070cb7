//! Where a request's batches are checked, and how much that may cost.

use bytes::Bytes;
use sortie_host::Queue;
use sortie_protocol::batch::{self, Allowance, Checked, Rejection, Rules};
use sortie_protocol::{ApiError, ErrorCode, Timestamp};

use crate::api::Context;

/// A request may decompress this much on the network thread. The rest is done where it holds up no other client.
const INLINE_BYTES: usize = 1 << 20;
/// A batch that decompresses to more waits for its turn, so that few do so at once.
const MODEST_BYTES: usize = 4 << 20;
/// What a request may decompress in all, besides a multiple of its own size.
const TOTAL_BYTES: usize = 256 << 20;
const TOTAL_PER_BYTE: usize = 16;
/// How many faulty records a response describes.
const FAULTS: usize = 1000;

pub(super) struct Checks<'a> {
    cx: &'a Context,
    now: Timestamp,
    inline: Allowance,
    /// What is left for other threads.
    total: usize,
}

impl<'a> Checks<'a> {
    pub fn new(cx: &'a Context, now: Timestamp, request_bytes: usize) -> Self {
        let inline = Allowance { bytes: INLINE_BYTES, faults: FAULTS };
        Self { cx, now, inline, total: TOTAL_BYTES + TOTAL_PER_BYTE * request_bytes }
    }

    pub async fn check(&mut self, records: Option<&Bytes>, rules: &Rules) -> Result<Checked, Rejection> {
        static NONE: Bytes = Bytes::new();
        let records = records.unwrap_or(&NONE);
        match batch::check_within(records, rules, self.now, &mut self.inline) {
            Some(checked) => checked,
            None => Box::pin(self.check_elsewhere(records, rules)).await,
        }
    }

    async fn check_elsewhere(&mut self, records: &Bytes, rules: &Rules) -> Result<Checked, Rejection> {
        if self.total == 0 {
            // Producers send the batch again, and the first of a request always gets its turn.
            let why = "the request's earlier batches took all the time allowed for decompression; send this one again";
            return Err(Rejection { error: ApiError::new(ErrorCode::RequestTimedOut, why), records: Vec::new() });
        }
        if let Some(checked) = self.attempt(records, rules, MODEST_BYTES, ()).await {
            return checked;
        }
        let turn = self.cx.broker.memory.decompressions.clone().acquire_owned().await;
        self.attempt(records, rules, usize::MAX, turn).await.expect("nothing exceeds this allowance")
    }

    /// The work holds `turn` to its end, even if the connection ends first.
    async fn attempt(
        &mut self,
        records: &Bytes,
        rules: &Rules,
        bytes: usize,
        turn: impl Send + 'static,
    ) -> Option<Result<Checked, Rejection>> {
        let (records, rules, now, mut left) = (records.clone(), *rules, self.now, Allowance { bytes, ..self.inline });
        let work = self.cx.broker.host.blocking(Queue::Compute, move |_| {
            let _turn = turn;
            (batch::check_within(&records, &rules, now, &mut left), left)
        });
        let (checked, left) = work.await;
        (self.total, self.inline.faults) = (self.total.saturating_sub(bytes - left.bytes), left.faults);
        checked
    }
}

//! Reads frames that start with a big-endian 32-bit length, in bounded memory.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep};

use crate::Reader;

/// Every connection may have a buffer of this size without asking the budget.
const SMALL: usize = 8 << 10;
/// How far a buffer grows so that one read takes in many frames.
const READ_AHEAD: usize = 256 << 10;
/// A frame up to this size gets its room at once. A larger one gets it as its bytes arrive.
const TRUSTED: usize = 2 << 20;
/// How often a connection with a large buffer must show that it needs it.
const PATIENCE: Duration = Duration::from_secs(1);
/// Receiving less than this in that time is stalling.
const PROGRESS: usize = 64 << 10;

/// Memory that many connections share for their read buffers.
pub struct Budget {
    bytes: Arc<Semaphore>,
    /// Whoever holds this may exceed the budget until its frame is whole, so that half-read frames cannot deadlock.
    overdraft: Arc<Mutex<()>>,
    waiting: AtomicUsize,
}

impl Budget {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self { bytes: Arc::new(Semaphore::new(bytes)), overdraft: Arc::default(), waiting: 0.into() })
    }
}

struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub struct Frames {
    reader: Reader,
    limit: usize,
    buffer: BytesMut,
    /// The size of the buffer's allocation.
    allocated: usize,
    /// The last read filled the buffer, so a larger one would have saved a system call.
    cramped: bool,
    budget: Option<Arc<Budget>>,
    charge: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedMutexGuard<()>>,
    review: Pin<Box<Sleep>>,
    received_since_review: usize,
}

impl Frames {
    /// A frame longer than `limit` is an `InvalidData` error.
    pub fn new(reader: Reader, limit: usize) -> Self {
        Self {
            reader,
            limit,
            buffer: BytesMut::new(),
            allocated: 0,
            cramped: false,
            budget: None,
            charge: None,
            overdraft: None,
            review: Box::pin(tokio::time::sleep(PATIENCE)),
            received_since_review: 0,
        }
    }

    /// When the budget runs out, connections that have stalled in mid-frame fail and the others wait.
    pub fn with_budget(self, budget: Arc<Budget>) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// The next frame without its length, or `None` if the stream ended between frames. Safe to cancel. The frame
    /// shares the read buffer: copy whatever must be kept for long.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(Some(frame));
            }
            self.make_room().await?;
            let large = self.allocated > SMALL;
            tokio::select! {
                biased;
                read = self.reader.read_buf(&mut self.buffer) => match read? {
                    0 if self.buffer.is_empty() => return Ok(None),
                    0 => return Err(ErrorKind::UnexpectedEof.into()),
                    read => {
                        self.cramped = self.buffer.len() == self.buffer.capacity();
                        self.received_since_review += read;
                    }
                },
                () = &mut self.review, if large => self.review_buffer()?,
            }
        }
    }

    /// The next frame if it has already been read.
    pub fn buffered(&mut self) -> io::Result<Option<Bytes>> {
        let Some(end) = self.frame_end()?.filter(|&end| end <= self.buffer.len()) else { return Ok(None) };
        self.buffer.advance(4);
        let frame = self.buffer.split_to(end - 4).freeze();
        if self.overdraft.is_some() {
            self.shrink();
        }
        Ok(Some(frame))
    }

    fn frame_end(&self) -> io::Result<Option<usize>> {
        let Some(length) = self.buffer.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) else {
            return Ok(None);
        };
        if length > self.limit {
            let message = format!("a frame of {length} bytes is over the limit of {}", self.limit);
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        Ok(Some(4 + length))
    }

    async fn make_room(&mut self) -> io::Result<()> {
        let held = self.buffer.len();
        let frame = self.frame_end()?.unwrap_or(0);
        let needed = match frame {
            ..=TRUSTED => frame.max(SMALL),
            _ if held < self.allocated => frame.min(self.allocated.max(TRUSTED)),
            _ => frame.min(TRUSTED.max(4 * held)),
        };
        let wanted = if std::mem::take(&mut self.cramped) { (2 * self.allocated).min(READ_AHEAD) } else { 0 };
        let size = if needed > self.allocated {
            self.charge_for(needed).await;
            needed
        } else if wanted > self.allocated && self.try_charge_for(wanted) {
            wanted
        } else {
            self.allocated
        };
        // Going back to the start of the allocation keeps it warm. It fails while an earlier frame is in use.
        let in_place = size == self.allocated
            && (self.buffer.try_reclaim(size - held) || self.buffer.capacity() >= needed.max(held + 1));
        if !in_place {
            self.reallocate(size);
        }
        Ok(())
    }

    fn reallocate(&mut self, size: usize) {
        let mut buffer = BytesMut::with_capacity(size);
        buffer.extend_from_slice(&self.buffer);
        if size > self.allocated {
            self.restart_review();
        }
        (self.buffer, self.allocated) = (buffer, size);
    }

    fn shrink(&mut self) {
        self.reallocate(self.buffer.len());
        (self.charge, self.overdraft) = (None, None);
    }

    fn shortfall(&self, size: usize) -> u32 {
        size.saturating_sub(SMALL + self.charge.as_ref().map_or(0, |charge| charge.num_permits())) as u32
    }

    fn add_charge(&mut self, more: OwnedSemaphorePermit) {
        match &mut self.charge {
            Some(charge) => charge.merge(more),
            None => self.charge = Some(more),
        }
    }

    fn try_charge_for(&mut self, size: usize) -> bool {
        let Some(budget) = &self.budget else { return true };
        budget.bytes.clone().try_acquire_many_owned(self.shortfall(size)).map(|more| self.add_charge(more)).is_ok()
    }

    async fn charge_for(&mut self, size: usize) {
        if self.overdraft.is_some() || self.try_charge_for(size) {
            return;
        }
        let Some(budget) = self.budget.clone() else { return };
        budget.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(&budget.waiting);
        tokio::select! {
            biased;
            Ok(more) = budget.bytes.clone().acquire_many_owned(self.shortfall(size)) => self.add_charge(more),
            overdraft = budget.overdraft.clone().lock_owned() => self.overdraft = Some(overdraft),
        }
    }

    fn restart_review(&mut self) {
        self.review.as_mut().reset(Instant::now() + PATIENCE);
        self.received_since_review = 0;
    }

    fn review_buffer(&mut self) -> io::Result<()> {
        let scarce = self.budget.as_ref().is_some_and(|budget| budget.waiting.load(Relaxed) > 0);
        let slow = self.received_since_review < PROGRESS;
        if self.frame_end()?.unwrap_or(0) <= SMALL {
            if slow || scarce {
                self.shrink();
            }
        } else if slow && scarce {
            return Err(io::Error::new(ErrorKind::TimedOut, "stalled in mid-frame while others waited for memory"));
        }
        self.restart_review();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, DuplexStream};

    use super::*;

    fn pipe(budget: &Arc<Budget>) -> (DuplexStream, Frames) {
        let (writer, reader) = tokio::io::duplex(32 << 20);
        (writer, Frames::new(Reader::Pipe(Box::new(reader)), 16 << 20).with_budget(budget.clone()))
    }

    async fn send(writer: &mut DuplexStream, claimed: usize, sent: usize) {
        writer.write_u32(claimed as u32).await.unwrap();
        writer.write_all(&vec![claimed as u8; sent]).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn frames_of_any_size_arrive_whole_even_beyond_the_budget() {
        let (mut writer, mut frames) = pipe(&Budget::new(1 << 20));
        let sizes = [0, 1, SMALL - 4, SMALL, 3, 9 << 20, 100_000, 100_001, TRUSTED, 5];
        for size in sizes {
            send(&mut writer, size, size).await;
        }
        let mut kept = Vec::new();
        for _ in sizes {
            kept.push(frames.next().await.unwrap().unwrap());
        }
        assert!(kept.iter().zip(sizes).all(|(frame, size)| *frame == vec![size as u8; size]));
        send(&mut writer, 17 << 20, 0).await;
        assert_eq!(frames.next().await.unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_frames_give_way_to_one_that_is_arriving() {
        let budget = Budget::new(1 << 20);
        let [mut first, mut second, mut honest] = [(); 3].map(|()| pipe(&budget));
        send(&mut first.0, 1 << 20, 10).await;
        send(&mut second.0, 1 << 20, 10).await;
        send(&mut honest.0, 500_000, 500_000).await;
        let stall = async |mut frames: Frames| frames.next().await.unwrap_err().kind();
        let read = async { honest.1.next().await.unwrap().unwrap().len() };
        let either = async {
            tokio::select! { biased; kind = stall(first.1) => kind, kind = stall(second.1) => kind }
        };
        assert_eq!(tokio::join!(biased; either, read), (ErrorKind::TimedOut, 500_000));
    }
}

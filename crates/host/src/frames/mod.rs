//! Reads frames that start with a big-endian 32-bit length, in bounded memory.

#[cfg(test)]
mod tests;

use std::future::pending;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, Sleep};

use crate::budget::Grant;
use crate::pool::{PATIENCE, is_stalling};
use crate::{Budget, Charge, Reader};

/// Every connection may have a buffer of this size without asking the budget.
const SMALL: usize = 8 << 10;
/// How far a buffer grows so that one read takes in many frames.
const READ_AHEAD: usize = 256 << 10;
/// A frame up to this size gets its room once it has filled the small buffer. A larger one gets it as its bytes arrive.
const TRUSTED: usize = 2 << 20;

pub struct Frames {
    reader: Reader,
    limit: usize,
    buffer: BytesMut,
    /// The size of the buffer's allocation.
    allocated: usize,
    /// The last read filled the buffer, so a larger one would have saved a system call.
    cramped: bool,
    /// With the charge for what is held outside the budget.
    budget: Option<(Arc<Budget>, Charge)>,
    grant: Option<Grant>,
    /// This frame's place in the queue for the budget.
    ticket: Option<u64>,
    review: Pin<Box<Sleep>>,
    /// The bytes that have arrived since the last review, and whether they finished a frame.
    progress: (usize, bool),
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
            grant: None,
            ticket: None,
            review: Box::pin(tokio::time::sleep(PATIENCE)),
            progress: (0, false),
        }
    }

    /// When the budget runs out, connections that have stalled in mid-frame fail and the others wait. A frame counts
    /// against it until [`Frames::handled`], or until [`Frames::set_aside`] moves it to `aside`.
    pub fn with_budget(self, budget: Arc<Budget>, aside: Charge) -> Self {
        Self { budget: Some((budget, aside)), ..self }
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
                        self.progress.0 += read;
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
        (self.ticket, self.progress.1) = (None, true);
        Ok(Some(self.buffer.split_to(end - 4).freeze()))
    }

    /// Says that the frames given out so far are no longer in use.
    pub fn handled(&mut self) -> io::Result<()> {
        // A producer that is never idle would otherwise keep its buffer while others wait.
        if self.is_overdrawn() || (self.grant.is_some() && self.is_scarce()) {
            self.shrink(0)
        } else if self.is_aside() {
            self.hold_aside(0)
        } else {
            Ok(())
        }
    }

    /// To be polled while the connection waits for something that its client can drag out. If that takes long, the
    /// budget gets back what it lent. Returns only if that fails.
    pub async fn set_aside(&mut self) -> io::Error {
        if self.grant.is_some() {
            (&mut self.review).await;
            if let Err(error) = self.leave_budget() {
                return error;
            }
        }
        pending().await
    }

    /// Like [`Frames::set_aside`], but also returns if the stream ends or a small buffer's worth of it is waiting.
    pub async fn watch(&mut self) -> io::Result<()> {
        while self.buffer.len() < SMALL {
            if self.buffer.len() == self.buffer.capacity() && !self.buffer.try_reclaim(1) {
                self.reallocate(self.allocated.max(SMALL));
            }
            tokio::select! {
                biased;
                read = self.reader.read_buf(&mut self.buffer) => if read? == 0 { break },
                () = &mut self.review, if self.grant.is_some() => self.leave_budget()?,
            }
        }
        Ok(())
    }

    /// Whether the end of the stream has already arrived, close behind the frames given out so far.
    pub async fn has_ended(&mut self) -> io::Result<bool> {
        let returned = tokio::select! {
            biased;
            watched = self.watch() => watched.map(|()| true)?,
            () = std::future::ready(()) => false,
        };
        Ok(returned && self.buffer.len() < SMALL)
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
        if self.is_aside() {
            // It takes the budget's leave to go on reading.
            self.allocated = 0;
        }
        let needed = match frame {
            _ if held < SMALL && self.allocated <= SMALL => SMALL,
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
            self.budget.iter_mut().for_each(|(_, aside)| aside.set(0));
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

    fn leave_budget(&mut self) -> io::Result<()> {
        let unshared = self.buffer.try_reclaim(self.allocated - self.buffer.len());
        self.shrink(if unshared { 0 } else { self.allocated })
    }

    /// Keeps only the unread bytes. Frames that are in use keep `pinned` bytes more.
    fn shrink(&mut self, pinned: usize) -> io::Result<()> {
        self.reallocate(self.buffer.len());
        self.grant = None;
        self.hold_aside(pinned)
    }

    fn hold_aside(&mut self, pinned: usize) -> io::Result<()> {
        let bytes = pinned + self.allocated.saturating_sub(SMALL);
        self.budget.as_mut().map_or(Ok(()), |(_, aside)| aside.try_set(bytes))
    }

    fn is_aside(&self) -> bool {
        self.budget.as_ref().is_some_and(|(_, aside)| aside.bytes() > 0)
    }

    fn is_overdrawn(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| grant.overdraft)
    }

    /// The budget, and what it has yet to lend for a buffer of this size, if anything.
    fn shortfall(&self, size: usize) -> Option<(&Arc<Budget>, usize)> {
        let missing = size.saturating_sub(SMALL + self.grant.as_ref().map_or(0, |grant| grant.bytes));
        self.budget.as_ref().map(|(budget, _)| (budget, missing)).filter(|_| missing > 0 && !self.is_overdrawn())
    }

    fn add_grant(&mut self, more: Grant) {
        match &mut self.grant {
            Some(grant) => grant.merge(more),
            None => self.grant = Some(more),
        }
    }

    fn try_charge_for(&mut self, size: usize) -> bool {
        let Some((budget, missing)) = self.shortfall(size) else { return true };
        budget.try_take(missing).map(|more| self.add_grant(more)).is_some()
    }

    async fn charge_for(&mut self, size: usize) {
        if !self.try_charge_for(size)
            && let Some((budget, missing)) = self.shortfall(size)
        {
            let more = budget.clone().take(missing, &mut self.ticket).await;
            self.add_grant(more);
        }
    }

    fn restart_review(&mut self) {
        self.review.as_mut().reset(Instant::now() + PATIENCE);
        self.progress = (0, false);
    }

    fn is_scarce(&self) -> bool {
        self.budget.as_ref().is_some_and(|(budget, _)| budget.is_scarce())
    }

    fn review_buffer(&mut self) -> io::Result<()> {
        let scarce = self.is_scarce();
        let (frame, (received, finished)) = (self.frame_end()?.unwrap_or(0), self.progress);
        let slow = is_stalling(received, frame);
        if frame <= SMALL {
            if slow || scarce {
                self.shrink(0)?;
            }
        } else if slow && scarce {
            if !finished {
                return Err(io::Error::new(ErrorKind::TimedOut, "stalled in mid-frame while others waited for memory"));
            }
            self.shrink(0)?;
        }
        self.restart_review();
        // A frame that begins after this has not had a whole period by the next review.
        self.progress.1 = frame <= SMALL;
        Ok(())
    }
}

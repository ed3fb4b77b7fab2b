//! The guest's end of the attach stream. When the bridge is gone or frozen, the guest exits and the sandbox with it.

use std::cell::Cell;
use std::io;
use std::time::{Duration, Instant};

use pier_bridge::frames::{Decoder, FromGuest, Question, TimeReport, ToGuest, encode};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::stdio::{stdin, stdout};

use crate::observe;
use pier_bridge::frames::OomKills;

const FIRST_LEASE: Duration = Duration::from_secs(120);
/// How far a deadline can be overrun before the bridge learns of it.
const REPORT_TIME_AFTER: Duration = Duration::from_millis(400);

pub struct Stream {
    decoder: Decoder,
    unreported: Cell<TimeReport>,
    pub lease_end: Instant,
}

impl Stream {
    pub fn open() -> io::Result<Self> {
        rustix::io::ioctl_fionbio(stdin(), true)?;
        rustix::io::ioctl_fionbio(stdout(), true)?;
        Ok(Self { decoder: Decoder::default(), unreported: Cell::default(), lease_end: Instant::now() + FIRST_LEASE })
    }

    pub fn read(&mut self, buffer: &mut [u8]) {
        match rustix::io::read(stdin(), &mut *buffer) {
            Ok(count @ 1..) => self.decoder.push(&buffer[..count]),
            Err(Errno::AGAIN | Errno::INTR) if Instant::now() < self.lease_end => {}
            _ => std::process::exit(0),
        }
    }

    pub fn next(&mut self) -> io::Result<Option<ToGuest>> {
        self.decoder.pop().map_err(io::Error::other)
    }

    pub fn renew(&mut self, duration: Duration) {
        self.lease_end = Instant::now() + duration;
        self.send(&FromGuest::Alive);
    }

    /// Answers a question at once, with what `work` makes of it.
    pub fn serve<Q: Question>(&self, id: u32, question: Q, work: impl FnOnce(Q) -> io::Result<Q::Answer>) {
        self.answer::<Q>(id, work(question));
    }

    pub fn answer<Q: Question>(&self, id: u32, answer: io::Result<Q::Answer>) {
        let encoded = answer.and_then(|answer| postcard::to_stdvec(&answer).map_err(io::Error::other));
        let answer = encoded.map(Into::into).map_err(|error| error.to_string());
        self.send(&FromGuest::Answer { id, oom_kills: oom_kills(), time: self.unreported.take(), answer });
    }

    pub fn note_time(&self, worked: Duration, starved: Duration) {
        let earlier = self.unreported.get();
        let report = TimeReport { worked: earlier.worked + worked, starved: earlier.starved + starved };
        self.unreported.set(report);
        if report.worked + report.starved >= REPORT_TIME_AFTER {
            self.report_time();
        }
    }

    pub fn report_time(&self) {
        self.send(&FromGuest::Time(self.unreported.take()));
    }

    pub fn send(&self, message: &FromGuest) {
        let frame = encode(message);
        let mut unsent = &frame[..];
        // The lease cannot be renewed while this blocks, so a slow answer may outlast it by the same margin.
        let mut give_up = self.lease_end.max(Instant::now() + Duration::from_secs(10));
        while !unsent.is_empty() {
            match rustix::io::write(stdout(), unsent) {
                Ok(count) => {
                    unsent = &unsent[count..];
                    give_up = give_up.max(Instant::now() + Duration::from_secs(10));
                }
                Err(Errno::AGAIN | Errno::INTR) if Instant::now() < give_up => {
                    poll_until(&mut [PollFd::from_borrowed_fd(stdout(), PollFlags::OUT)], give_up);
                }
                Err(_) => std::process::exit(0),
            }
        }
    }
}

pub fn poll_until(sources: &mut [PollFd], wake: Instant) {
    let timeout = wake.saturating_duration_since(Instant::now()).min(Duration::from_secs(60));
    // An interrupted wait only makes the caller look early.
    let _ = poll(sources, Timespec::try_from(timeout).ok().as_ref());
}

fn oom_kills() -> OomKills {
    let count = observe::oom_kills();
    if count == 0 {
        return OomKills::default();
    }
    OomKills {
        count,
        peak_memory_bytes: observe::peak_memory_bytes(),
        limit_sufficed: observe::memory_limit_sufficed(),
    }
}

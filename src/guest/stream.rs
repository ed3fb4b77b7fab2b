//! The guest's end of the attach stream. When the bridge is gone or frozen, the guest exits and the sandbox with it.

use std::io;
use std::time::{Duration, Instant};

use pier_bridge::frames::{Decoder, FromGuest, Question, ToGuest, encode};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::stdio::{stdin, stdout};

use crate::{observe, poll_until};

const FIRST_LEASE: Duration = Duration::from_secs(120);

pub struct Stream {
    decoder: Decoder,
    pub lease_end: Instant,
}

impl Stream {
    pub fn open() -> io::Result<Self> {
        rustix::io::ioctl_fionbio(stdin(), true)?;
        rustix::io::ioctl_fionbio(stdout(), true)?;
        Ok(Self { decoder: Decoder::default(), lease_end: Instant::now() + FIRST_LEASE })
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
        self.send(&FromGuest::Answer { id, oom_kills: observe::oom_kills(), answer });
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

//! Writes that wait for the reader, even if whoever started the bridge made the descriptor non-blocking.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

/// Clearing the descriptor's flag instead would change it for the parent too.
#[derive(Clone, Copy)]
pub struct Blocking(BorrowedFd<'static>);

impl Blocking {
    pub const STDOUT: Self = Self(rustix::stdio::stdout());
    pub const STDERR: Self = Self(rustix::stdio::stderr());

    /// Whether a write would have to wait for the reader.
    pub(super) fn is_full(self) -> bool {
        self.poll(Some(&Timespec::default())) == Ok(0)
    }

    fn poll(self, timeout: Option<&Timespec>) -> Result<usize, Errno> {
        retry_on_intr(|| poll(&mut [PollFd::from_borrowed_fd(self.0, PollFlags::OUT)], timeout))
    }
}

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(self.0, bytes) {
                Err(Errno::AGAIN) => self.poll(None)?,
                written => return Ok(written?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

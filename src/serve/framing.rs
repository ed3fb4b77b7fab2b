//! One JSON object per line, in and out.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use serde::Serialize;

use super::blocking::Blocking;
use crate::contract::{Line, MAX_LINE_BYTES, Refused, RejectionCause, parse_line, without_bom};

/// The limit is on a line's content.
const MAX_RAW_BYTES: usize = MAX_LINE_BYTES + "\u{feff}\r\n".len();

/// The lines that are not blank.
pub struct Lines<R> {
    input: BufReader<R>,
    number: u64,
}

pub struct Framed {
    /// From 1.
    pub number: u64,
    pub bytes: usize,
    pub line: Line,
}

enum Raw {
    Line(Vec<u8>),
    TooLong,
    EndOfInput,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input: BufReader::with_capacity(256 << 10, input), number: 0 }
    }

    fn read_framed(&mut self) -> io::Result<Option<Framed>> {
        loop {
            self.number += 1;
            let raw = match self.read_raw()? {
                Raw::Line(raw) => raw,
                Raw::TooLong => return Ok(Some(self.too_long())),
                Raw::EndOfInput => return Ok(None),
            };
            // On any line, since files are often joined with `cat`.
            let content = without_bom(&raw).trim_ascii_end();
            if content.len() > MAX_LINE_BYTES {
                return Ok(Some(self.too_long()));
            }
            if !content.is_empty() {
                return Ok(Some(Framed { number: self.number, bytes: content.len(), line: parse_line(content) }));
            }
        }
    }

    fn read_raw(&mut self) -> io::Result<Raw> {
        let mut raw = Vec::new();
        while !raw.ends_with(b"\n") {
            if raw.len() == MAX_RAW_BYTES {
                drop(raw);
                self.input.skip_until(b'\n')?;
                return Ok(Raw::TooLong);
            }
            // Doubles as a `Vec` would, but never past the limit.
            let room = raw.len().max(4096).min(MAX_RAW_BYTES - raw.len());
            raw.reserve_exact(room);
            let read = (&mut self.input).take(room as u64).read_until(b'\n', &mut raw)?;
            if read == 0 {
                break;
            }
        }
        Ok(if raw.is_empty() { Raw::EndOfInput } else { Raw::Line(raw) })
    }

    fn too_long(&self) -> Framed {
        let detail = format!("the line is longer than {MAX_LINE_BYTES} bytes; seal a smaller package");
        let refused = Refused { cell_id: None, rejection: RejectionCause::LineTooLong.because(detail) };
        Framed { number: self.number, bytes: 0, line: Line::Refused(refused) }
    }
}

impl<R: Read> Iterator for Lines<R> {
    type Item = io::Result<Framed>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_framed().transpose()
    }
}

/// Writes one line to stdout, however long its reader takes.
pub fn write_line(value: &impl Serialize) -> io::Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, Blocking::STDOUT);
    serde_json::to_writer(&mut stdout, value)?;
    stdout.write_all(b"\n")?;
    stdout.flush()
}

//! One JSON object per line, in and out.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use serde::Serialize;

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

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input: BufReader::with_capacity(256 << 10, input), number: 0 }
    }

    /// `None` at the end of input, and `Some(None)` for a line that was too long to keep.
    fn read_raw(&mut self) -> io::Result<Option<Option<Vec<u8>>>> {
        let mut raw = Vec::new();
        while !raw.ends_with(b"\n") {
            if raw.len() == MAX_RAW_BYTES {
                drop(raw);
                return self.input.skip_until(b'\n').map(|_| Some(None));
            }
            // Doubles as a `Vec` would, but never past the limit.
            let room = raw.len().max(4096).min(MAX_RAW_BYTES - raw.len());
            raw.reserve_exact(room);
            if (&mut self.input).take(room as u64).read_until(b'\n', &mut raw)? == 0 {
                break;
            }
        }
        Ok((!raw.is_empty()).then_some(Some(raw)))
    }
}

impl<R: Read> Iterator for Lines<R> {
    type Item = io::Result<Framed>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let raw = match self.read_raw().transpose()? {
                Ok(raw) => raw,
                Err(error) => return Some(Err(error)),
            };
            self.number += 1;
            // On any line, since files are often joined with `cat`.
            let content = raw.as_deref().map(|raw| without_bom(raw).trim_ascii_end());
            let (bytes, line) = match content {
                Some([]) => continue,
                Some(content) if content.len() <= MAX_LINE_BYTES => (content.len(), parse_line(content)),
                _ => {
                    let detail = format!("the line is longer than {MAX_LINE_BYTES} bytes; seal a smaller package");
                    (
                        0,
                        Line::Refused(Refused {
                            cell_id: None,
                            rejection: RejectionCause::LineTooLong.because(detail),
                        }),
                    )
                }
            };
            return Some(Ok(Framed { number: self.number, bytes, line }));
        }
    }
}

/// Writes one line to stdout, and flushes it.
pub fn write_line(value: &impl Serialize) -> io::Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    serde_json::to_writer(&mut stdout, value)?;
    stdout.write_all(b"\n")?;
    stdout.flush()
}

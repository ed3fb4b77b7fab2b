//! A tool's reply, which can be rendered to any size.

use std::fmt::Write;

use crate::evidence::ToolReply;
use crate::frames::Page;
use crate::frames::cut::{Excerpt, ends};

/// Room for the longest note about a cut.
const NOTE_BYTES: usize = 112;
/// An error can quote what the model sent.
const MAX_ERROR_CHARS: usize = 500;
/// Errors are not cut to fit, and none is longer.
const UNCUT_BYTES: usize = 4096;
const ERROR: &str = "error: ";

pub struct FullReply {
    /// The first line, and any notes after it.
    heading: String,
    body: Payload,
}

enum Payload {
    None,
    /// `tail` is empty if `head` is all of it.
    Output {
        head: String,
        tail: String,
        total: u64,
    },
    Page(Page, Position),
    /// An earlier attempt rendered it.
    Recorded(ToolReply),
}

/// Where in a file a page starts.
#[derive(Clone, Copy)]
pub struct Position {
    pub line: u64,
    /// `None` if the model has no way to name one.
    pub byte: Option<u64>,
}

impl FullReply {
    pub fn plain(text: impl Into<String>) -> Self {
        Self { heading: text.into(), body: Payload::None }
    }

    pub fn error(message: impl std::fmt::Display) -> Self {
        let message: String = message.to_string().chars().take(MAX_ERROR_CHARS).collect();
        Self::long_error(&message)
    }

    /// For words of the bridge's own.
    pub fn long_error(message: &str) -> Self {
        Self::plain(format!("{ERROR}{message}\n"))
    }

    pub fn exit(code: i32) -> Self {
        Self::plain(format!("exit={code}\n"))
    }

    pub fn recorded(reply: ToolReply) -> Self {
        Self { heading: String::new(), body: Payload::Recorded(reply) }
    }

    pub fn with_output(self, output: &Excerpt) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let body = if output.dropped() == 0 {
            let whole = [&output.head[..], &output.tail].concat();
            Payload::Output { head: text(&whole), tail: String::new(), total: output.total }
        } else {
            Payload::Output { head: text(&output.head), tail: text(&output.tail), total: output.total }
        };
        Self { body, ..self }
    }

    pub fn with_page(self, page: Page, start: Position) -> Self {
        Self { body: Payload::Page(page, start), ..self }
    }

    pub fn mention(&mut self, note: &str) {
        let _ = writeln!(self.heading, "[{note}]");
    }

    /// The first line, which says how the call ended.
    pub fn status(&self) -> &str {
        let text = match &self.body {
            Payload::Recorded(reply) => &reply.text,
            _ => &self.heading,
        };
        text.lines().next().unwrap_or_default()
    }

    pub fn is_error(&self) -> bool {
        self.status().starts_with(ERROR)
    }

    /// At most `limit` bytes, unless that is too few even to say what was cut.
    pub fn render(&self, limit: usize) -> ToolReply {
        let room = limit.saturating_sub(self.heading.len());
        let room_when_cut = room.saturating_sub(NOTE_BYTES);
        let whole = |body: &str| ToolReply { text: [&self.heading, body].concat(), truncated: false };
        let cut = |body: String| ToolReply { truncated: true, ..whole(&body) };
        match &self.body {
            Payload::None => whole(""),
            Payload::Output { head, tail, .. } if tail.is_empty() && head.len() <= room => whole(head),
            Payload::Output { head, tail, total } => {
                let tail = if tail.is_empty() { head } else { tail };
                let (start, end) = ends(head, tail, room_when_cut / 2);
                cut(format!("{start}\n[cut here; the whole output had {total} bytes]\n{end}"))
            }
            Payload::Page(page, start) => {
                let text = String::from_utf8_lossy(&page.bytes);
                if !page.cut && text.len() <= room {
                    return whole(&text);
                }
                cut(partial_page(page, *start, room_when_cut))
            }
            // It fitted before, unless it is from a turn that was interrupted.
            Payload::Recorded(ToolReply { text, truncated }) if text.len() <= room.max(UNCUT_BYTES) => {
                ToolReply { text: text.clone(), truncated: *truncated }
            }
            Payload::Recorded(ToolReply { text, .. }) => {
                let (start, end) = ends(text, text, room_when_cut / 2);
                cut(format!("{start}\n[cut here]\n{end}"))
            }
        }
    }
}

/// As many whole lines as fit `room`, else a part of the first, and a note that says where to go on.
fn partial_page(page: &Page, start: Position, room: usize) -> String {
    let fitting = fitting_start(&page.bytes, room);
    if let Some(end) = memchr::memrchr(b'\n', fitting) {
        let lines = String::from_utf8_lossy(&fitting[..=end]);
        let next = start.line + lines.matches('\n').count() as u64;
        return format!("{lines}[partial page of a file of {} bytes] next start_line={next}", page.file_bytes);
    }
    let part = String::from_utf8_lossy(fitting);
    match start.byte {
        Some(byte) => {
            let next = byte + fitting.len() as u64;
            format!("{part}\n[line cut; go on with start_byte={next}] next start_line={}", start.line)
        }
        None => format!("{part}\n[line cut; run_command can show the rest] next start_line={}", start.line + 1),
    }
}

/// The longest start whose text has at most `room` bytes. What is not UTF-8 grows into replacement characters.
fn fitting_start(bytes: &[u8], mut room: usize) -> &[u8] {
    let mut length = 0;
    for chunk in bytes.utf8_chunks() {
        let valid = chunk.valid();
        let needed = valid.len() + char::REPLACEMENT_CHARACTER.len_utf8();
        if needed > room {
            return &bytes[..length + valid.floor_char_boundary(room)];
        }
        room -= needed;
        length += valid.len() + chunk.invalid().len();
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(bytes: &[u8], byte: Option<u64>) -> FullReply {
        let page = Page { bytes: bytes.to_vec().into(), cut: false, file_bytes: bytes.len() as u64 };
        FullReply::exit(0).with_page(page, Position { line: 5, byte })
    }

    #[test]
    fn a_page_says_where_the_next_one_starts() {
        let limit = "exit=0\n".len() + NOTE_BYTES + 6;
        let long = |start: &[u8]| [start, &[b'x'; 200]].concat();
        let cases = [
            (page(b"a\nb", None), "a\nb"),
            (page(&long(b"a\nb\n"), None), "a\nb\n[partial page of a file of 204 bytes] next start_line=7"),
            (page(&long(b""), None), "xxxxxx\n[line cut; run_command can show the rest] next start_line=6"),
            (page(&long(b""), Some(10)), "xxxxxx\n[line cut; go on with start_byte=16] next start_line=5"),
            (page(&long("xxxé€".as_bytes()), Some(0)), "xxxé\n[line cut; go on with start_byte=5] next start_line=5"),
            (page(&long(b"\xff"), Some(0)), "\u{fffd}xxx\n[line cut; go on with start_byte=4] next start_line=5"),
        ];
        for (reply, body) in cases {
            let expected = ToolReply { text: format!("exit=0\n{body}"), truncated: body.contains('[') };
            assert_eq!(reply.render(limit), expected);
        }
    }

    #[test]
    fn long_output_keeps_its_ends_within_the_limit() {
        let mut output = Excerpt::default();
        output.push(format!("start{}end", "é".repeat(5000)).as_bytes(), 1000);
        for limit in [200, 201, 1000, 2000] {
            let ToolReply { text, truncated } = FullReply::exit(1).with_output(&output).render(limit);
            assert!(text.starts_with("exit=1\nstart") && text.ends_with("end") && text.contains("10008 bytes"));
            assert!(truncated && text.len() <= limit, "{limit}");
        }
    }
}

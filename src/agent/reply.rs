//! A tool's reply, which can be rendered to any size.

use std::fmt::Write;

use crate::frames::{Excerpt, Page};

/// Room for the longest note about a cut.
const NOTE_BYTES: usize = 112;

pub struct Reply {
    /// The first line, and any notes after it.
    heading: String,
    body: Body,
}

enum Body {
    None,
    /// `tail` is empty if `head` is all of it.
    Output {
        head: String,
        tail: String,
        total: u64,
    },
    Page {
        text: String,
        start_line: u64,
        cut: bool,
        file_bytes: u64,
    },
}

impl Reply {
    pub fn error(message: impl std::fmt::Display) -> Self {
        // It can quote what the model sent.
        let message: String = message.to_string().chars().take(500).collect();
        Self { heading: format!("error: {message}\n"), body: Body::None }
    }

    pub fn exit(code: i32) -> Self {
        Self { heading: format!("exit={code}\n"), body: Body::None }
    }

    pub fn with_output(self, output: &Excerpt) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (head, tail) = match output.dropped() {
            0 => (text(&[&output.head[..], &output.tail].concat()), String::new()),
            _ => (text(&output.head), text(&output.tail)),
        };
        Self { body: Body::Output { head, tail, total: output.total }, ..self }
    }

    pub fn with_page(self, page: &Page, start_line: u64) -> Self {
        let text = String::from_utf8_lossy(&page.bytes).into_owned();
        Self { body: Body::Page { text, start_line, cut: page.cut, file_bytes: page.file_bytes }, ..self }
    }

    pub fn mention(&mut self, note: &str) {
        let _ = writeln!(self.heading, "[{note}]");
    }

    pub fn mention_oom_kills(&mut self, count: u64) {
        if count > 0 {
            self.mention(&format!(
                "out of memory: the kernel's OOM killer ended {count} process(es) at the memory limit"
            ));
        }
    }

    /// At most `limit` bytes, unless that is too few even to say what was cut.
    pub fn render(&self, limit: usize) -> String {
        let (heading, room) = (&self.heading, limit.saturating_sub(self.heading.len()));
        let room_when_cut = room.saturating_sub(NOTE_BYTES);
        match &self.body {
            Body::None => heading.clone(),
            Body::Output { head, tail, .. } if tail.is_empty() && head.len() <= room => format!("{heading}{head}"),
            Body::Output { head, tail, total } => {
                let tail = if tail.is_empty() { head } else { tail };
                let start = &head[..head.floor_char_boundary(room_when_cut / 2)];
                let end = &tail[tail.ceil_char_boundary(tail.len().saturating_sub(room_when_cut / 2))..];
                format!("{heading}{start}\n[cut here; the whole output had {total} bytes]\n{end}")
            }
            Body::Page { text, cut: false, .. } if text.len() <= room => format!("{heading}{text}"),
            Body::Page { text, start_line, file_bytes, .. } => {
                let fitting = &text[..text.floor_char_boundary(room_when_cut)];
                let Some(end) = fitting.rfind('\n') else {
                    let next = start_line + 1;
                    return format!(
                        "{heading}{fitting}\n[line cut; run_command can show the rest] next start_line={next}"
                    );
                };
                let (lines, next) = (&fitting[..=end], start_line + fitting.matches('\n').count() as u64);
                format!("{heading}{lines}[partial page of a file of {file_bytes} bytes] next start_line={next}")
            }
        }
    }
}

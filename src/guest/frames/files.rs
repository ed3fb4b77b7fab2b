//! The questions behind the file tools.

use bytes::Bytes;
use memchr::memmem;
use serde::{Deserialize, Serialize};

questions!(FileQuestion in Ask::File {
    Read -> Page,
    Write -> (),
    Replace -> (),
    StoreAnswer -> (),
});

#[derive(Serialize, Deserialize)]
pub struct Target {
    /// Absolute, or relative to the working copy.
    pub path: String,
    /// Whether it may lie outside the working copy.
    pub anywhere: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Read {
    pub target: Target,
    pub start_line: u64,
    /// How much of `start_line` to skip.
    pub start_byte: u64,
    pub end_line: u64,
    pub keep: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub bytes: Bytes,
    /// The asked lines go on after `bytes`.
    pub cut: bool,
    pub file_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Write {
    pub target: Target,
    pub content: String,
}

#[derive(Serialize, Deserialize)]
pub struct Replace {
    pub target: Target,
    pub old: String,
    pub new: String,
    /// In a file with CRLF line ends, an LF in `old` or `new` stands for one of those.
    pub adapts_line_ends: bool,
}

/// The `completion` agent's answer.
#[derive(Serialize, Deserialize)]
pub struct StoreAnswer(pub String);

impl Replace {
    /// The error is in words for the model.
    pub fn apply(&self, content: &mut Vec<u8>) -> Result<(), String> {
        let (old, new) = if self.means_crlf(content) {
            (with_crlf(&self.old), with_crlf(&self.new))
        } else {
            (self.old.clone(), self.new.clone())
        };
        let start = only_occurrence(content, &old)?;
        content.splice(start..start + old.len(), new.bytes());
        Ok(())
    }

    fn means_crlf(&self, content: &[u8]) -> bool {
        if !self.adapts_line_ends || self.old.contains('\r') {
            return false;
        }
        let crlf_lines = memmem::find_iter(content, "\r\n").count();
        let has_only_crlf = crlf_lines == memchr::memchr_iter(b'\n', content).count();
        crlf_lines > 0 && (has_only_crlf || memmem::find(content, self.old.as_bytes()).is_none())
    }
}

fn with_crlf(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\n', "\r\n")
}

fn only_occurrence(content: &[u8], old: &str) -> Result<usize, String> {
    let finder = memmem::Finder::new(old);
    let count = match finder.find(content) {
        None => 0,
        Some(start) if content.get(start + 1..).and_then(|rest| finder.find(rest)).is_none() => return Ok(start),
        // `aa` is ambiguous in `aaa` too, though the two matches overlap.
        Some(_) => finder.find_iter(content).count().max(2),
    };
    Err(format!("`old` occurs {count} times, but must occur exactly once"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_keeps_the_files_line_ends() {
        let cases = [
            ("a\nb\n", "a\nb", "c\nd", true, Ok("c\nd\n")),
            ("a\r\nb\r\n", "a\nb", "c\nd", true, Ok("c\r\nd\r\n")),
            ("a\r\nb\r\n", "a", "c\nd", true, Ok("c\r\nd\r\nb\r\n")),
            ("a\r\nb\r\n", "\nb", "", true, Ok("a\r\n")),
            ("a\r\nb\r\n", "a\r\n", "a\n", true, Ok("a\nb\r\n")),
            ("a\r\nb\r\nc\nd\n", "a\nb", "x\ny", true, Ok("x\r\ny\r\nc\nd\n")),
            ("a\r\nb\r\nc\nd\n", "c\nd", "x\ny", true, Ok("a\r\nb\r\nx\ny\n")),
            ("a", "a", "b\nc", true, Ok("b\nc")),
            ("a\r\nb\r\n", "a\nb", "c", false, Err(0)),
            ("aaa", "aa", "b", true, Err(2)),
            ("a a a", "a", "b", true, Err(3)),
        ];
        for (content, old, new, adapts_line_ends, expected) in cases {
            let target = Target { path: String::new(), anywhere: false };
            let mut edited = content.as_bytes().to_vec();
            let applied = Replace { target, old: old.into(), new: new.into(), adapts_line_ends }.apply(&mut edited);
            match expected {
                Ok(expected) => assert_eq!(String::from_utf8(edited).unwrap(), expected),
                Err(count) => assert!(applied.unwrap_err().contains(&format!("occurs {count} times")), "{content}"),
            }
        }
    }
}

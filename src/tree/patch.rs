//! Writes changes in the format that `git apply` reads.

use std::fmt::Write;

use gix_imara_diff::{InternedInput, Token};
use miniz_oxide::deflate::{CompressionLevel, compress_to_vec_zlib};
use sha1::{Digest, Sha1};
use tokio_util::sync::CancellationToken;

use super::diff;
use crate::contract::{Entry, as_text};

const CONTEXT_LINES: u32 = 3;
const BINARY_LINE_BYTES: usize = 52;

/// One path's change. `None` is a file that does not exist.
pub struct Change {
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

/// What it returns after `give_up` is no patch.
pub fn write(path: &[u8], change: &Change, give_up: &CancellationToken) -> String {
    let mut patch = Patch { text: String::new(), path };
    match (change.old.as_ref(), change.new.as_ref()) {
        (Some(old), Some(new)) if needs_replacing(old, new) => {
            patch.write_change(Some(old), None, give_up);
            patch.write_change(None, Some(new), give_up);
        }
        (old, new) => patch.write_change(old, new, give_up),
    }
    patch.text
}

/// A deletion that names the content by its hash, in a few lines whatever its size.
pub fn write_short_deletion(path: &[u8], old: &Entry) -> String {
    let mut patch = Patch { text: String::new(), path };
    patch.write_header(Some(old), None);
    patch.write_binary(Some(old), None);
    patch.text
}

/// No hunk turns a file into a symlink. Text that replaces bytes is written anew, so that it can be read.
fn needs_replacing(old: &Entry, new: &Entry) -> bool {
    old.is_symlink() != new.is_symlink() || (as_text(&old.content).is_none() && as_text(&new.content).is_some())
}

struct Patch<'a> {
    text: String,
    path: &'a [u8],
}

impl Patch<'_> {
    fn write_change(&mut self, old: Option<&Entry>, new: Option<&Entry>, give_up: &CancellationToken) {
        self.write_header(old, new);
        if content(old) == content(new) {
            return;
        }
        let (Some(old_text), Some(new_text)) = (as_text(content(old)), as_text(content(new))) else {
            return self.write_binary(old, new);
        };
        if old.is_some_and(Entry::is_symlink) && new.is_some() {
            self.write_index(old, new);
        }
        let side = |prefix, exists: bool| if exists { name(prefix, self.path) } else { "/dev/null".into() };
        let _ = write!(self.text, "--- {}\n+++ {}\n", side("a", old.is_some()), side("b", new.is_some()));
        write_hunks(&mut self.text, old_text, new_text, give_up);
    }

    fn write_header(&mut self, old: Option<&Entry>, new: Option<&Entry>) {
        let _ = writeln!(self.text, "diff --git {} {}", name("a", self.path), name("b", self.path));
        let octal = |entry: &Entry| entry.mode.octal();
        let _ = match (old.map(octal), new.map(octal)) {
            (None, Some(new)) => writeln!(self.text, "new file mode {new}"),
            (Some(old), None) => writeln!(self.text, "deleted file mode {old}"),
            (Some(old), Some(new)) if old != new => writeln!(self.text, "old mode {old}\nnew mode {new}"),
            _ => Ok(()),
        };
    }

    fn write_index(&mut self, old: Option<&Entry>, new: Option<&Entry>) {
        let _ = write!(self.text, "index {}..{}", blob_id(old), blob_id(new));
        let _ = match (old, new) {
            (Some(old), Some(new)) if old.mode == new.mode => writeln!(self.text, " {}", old.mode.octal()),
            _ => writeln!(self.text),
        };
    }

    /// The whole new content, deflated, in lines of base 85 that each start with their length.
    fn write_binary(&mut self, old: Option<&Entry>, new: Option<&Entry>) {
        self.write_index(old, new);
        let _ = writeln!(self.text, "GIT binary patch\nliteral {}", content(new).len());
        let deflated = compress_to_vec_zlib(content(new), CompressionLevel::BestSpeed as u8);
        for line in deflated.chunks(BINARY_LINE_BYTES) {
            let length = line.len() as u8;
            self.text.push(char::from(if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 }));
            let mut padded = line.to_vec();
            padded.resize(line.len().next_multiple_of(4), 0);
            let _ = writeln!(self.text, "{}", base85::encode(&padded));
        }
        self.text.push('\n');
    }
}

fn content(entry: Option<&Entry>) -> &[u8] {
    entry.map_or(&[], |entry| &entry.content)
}

fn blob_id(entry: Option<&Entry>) -> String {
    let Some(Entry { content, .. }) = entry else { return "0".repeat(40) };
    hex::encode(Sha1::new_with_prefix(format!("blob {}\0", content.len())).chain_update(content).finalize())
}

/// Quoted as in C where it has to be. Unquoted, a name with spaces can be split in more than one way.
fn name(prefix: &str, path: &[u8]) -> String {
    let mut name = format!("{prefix}/");
    for chunk in path.utf8_chunks() {
        for character in chunk.valid().chars() {
            let _ = match character {
                '"' | '\\' => write!(name, "\\{character}"),
                _ if character.is_ascii_control() => write!(name, "\\{:03o}", character as u8),
                _ => write!(name, "{character}"),
            };
        }
        for byte in chunk.invalid() {
            let _ = write!(name, "\\{byte:03o}");
        }
    }
    if name.contains([' ', '\\']) { format!("\"{name}\"") } else { name }
}

fn write_hunks(patch: &mut String, old: &str, new: &str, give_up: &CancellationToken) {
    // Lines end at `\n` alone and keep it, as they do for git.
    let input = InternedInput::new(old, new);
    let Some(changes) = diff::changes(&input, give_up) else { return };
    let write_lines = |patch: &mut String, sign: char, side: &[Token], start: u32, end: u32| {
        for line in side[start as usize..end as usize].iter().map(|token| input.interner[*token]) {
            patch.push(sign);
            patch.push_str(line);
            if !line.ends_with('\n') {
                patch.push_str("\n\\ No newline at end of file\n");
            }
        }
    };
    for group in changes.chunk_by(|one, next| next.before.start - one.before.end <= 2 * CONTEXT_LINES) {
        let first = &group[0];
        let last = &group[group.len() - 1];
        let lead = first.before.start.min(CONTEXT_LINES);
        let trail = (input.before.len() as u32 - last.before.end).min(CONTEXT_LINES);
        let before = line_range(first.before.start - lead, last.before.end + trail);
        let after = line_range(first.after.start - lead, last.after.end + trail);
        let _ = writeln!(patch, "@@ -{before} +{after} @@");
        let mut position = first.before.start - lead;
        for change in group {
            write_lines(patch, ' ', &input.before, position, change.before.start);
            write_lines(patch, '-', &input.before, change.before.start, change.before.end);
            write_lines(patch, '+', &input.after, change.after.start, change.after.end);
            position = change.before.end;
        }
        write_lines(patch, ' ', &input.before, position, position + trail);
    }
}

/// Lines count from 1, and an empty range names the line before it.
fn line_range(start: u32, end: u32) -> String {
    let first_line = if start == end { start } else { start + 1 };
    format!("{first_line},{}", end - start)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contract::Mode;

    fn entry(mode: Mode, content: &'static [u8]) -> Option<Entry> {
        Some(Entry { mode, content: content.into() })
    }

    #[test]
    fn each_kind_of_change_has_its_form() {
        let cases = [
            (None, entry(Mode::File, b""), "new file mode 100644\n"),
            (entry(Mode::File, b"\0"), entry(Mode::Executable, b"\0"), "old mode 100644\nnew mode 100755\n"),
            (
                entry(Mode::File, b"x\ny\n"),
                entry(Mode::File, b"x\nz"),
                "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n x\n-y\n+z\n\\ No newline at end of file\n",
            ),
            (
                None,
                entry(Mode::Symlink, b"x"),
                "new file mode 120000\n--- /dev/null\n+++ b/f\n@@ -0,0 +1,1 @@\n+x\n\\ No newline at end of file\n",
            ),
            (
                entry(Mode::File, b"\0"),
                None,
                "deleted file mode 100644\n\
                 index f76dd238ade08917e6712764a16a22005a50573d..0000000000000000000000000000000000000000\n\
                 GIT binary patch\nliteral 0\nHcmV?d00001\n\n",
            ),
        ];
        for (old, new, expected) in cases {
            let patch = write(b"f", &Change { old, new }, &CancellationToken::new());
            assert_eq!(patch, format!("diff --git a/f b/f\n{expected}"));
        }
    }

    #[test]
    fn a_name_cannot_break_out_of_its_line() {
        let cases: [(&[u8], &str); 4] = [
            ("é".as_bytes(), "a/é"),
            (b"x y", r#""a/x y""#),
            (b"\"\\\n", r#""a/\"\\\012""#),
            (b"caf\xe9", r#""a/caf\351""#),
        ];
        for (path, expected) in cases {
            assert_eq!(name("a", path), expected);
        }
    }
}

//! Writes changes in the format that `git apply` reads.

use std::fmt::Write;

use gix_imara_diff::{InternedInput, Token};
use sha1::{Digest, Sha1};

use super::diff;
use crate::contract::{as_text, is_executable};

const CONTEXT_LINES: u32 = 3;

/// Appends one file's change. `None` is a file that does not exist.
pub fn write_change(patch: &mut String, path: &str, old: Option<&[u8]>, new: Option<&str>) {
    let old_text = old.and_then(as_text);
    if let (Some(binary), None) = (old, old_text) {
        // A text hunk cannot name binary content, so the file is deleted and, if need be, made anew.
        write_header(patch, path, old, None);
        let blob = Sha1::new_with_prefix(format!("blob {}\0", binary.len())).chain_update(binary).finalize();
        // The last part is zlib's empty stream in git's base 85.
        let _ = write!(patch, "index {}..{:040}\nGIT binary patch\nliteral 0\nHcmV?d00001\n\n", hex::encode(blob), 0);
        if new.is_some() {
            write_change(patch, path, None, new);
        }
        return;
    }
    write_header(patch, path, old, new.map(str::as_bytes));
    if old_text.unwrap_or_default() != new.unwrap_or_default() {
        let side = |prefix, exists: bool| if exists { name(prefix, path) } else { "/dev/null".into() };
        let _ = write!(patch, "--- {}\n+++ {}\n", side("a", old.is_some()), side("b", new.is_some()));
        write_hunks(patch, old_text.unwrap_or_default(), new.unwrap_or_default());
    }
}

fn write_header(patch: &mut String, path: &str, old: Option<&[u8]>, new: Option<&[u8]>) {
    let mode = |content| if is_executable(content) { "100755" } else { "100644" };
    let _ = writeln!(patch, "diff --git {} {}", name("a", path), name("b", path));
    let _ = match (old.map(mode), new.map(mode)) {
        (None, Some(new)) => writeln!(patch, "new file mode {new}"),
        (Some(old), None) => writeln!(patch, "deleted file mode {old}"),
        (Some(old), Some(new)) if old != new => writeln!(patch, "old mode {old}\nnew mode {new}"),
        _ => Ok(()),
    };
}

/// Unquoted, a name with spaces can be split in more than one way. A safe path has no backslash to escape.
fn name(prefix: &str, path: &str) -> String {
    if path.contains([' ', '"']) {
        format!("\"{prefix}/{}\"", path.replace('"', "\\\""))
    } else {
        format!("{prefix}/{path}")
    }
}

fn write_hunks(patch: &mut String, old: &str, new: &str) {
    // Lines end at `\n` alone and keep it, as they do for git.
    let input = InternedInput::new(old, new);
    let changes = diff::changes(&input);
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
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let lead = first.before.start.min(CONTEXT_LINES);
        let trail = (input.before.len() as u32 - last.before.end).min(CONTEXT_LINES);
        let range = |start: u32, end: u32| {
            let count = end + trail - (start - lead);
            format!("{},{count}", start - lead + u32::from(count > 0))
        };
        let (before, after) = (range(first.before.start, last.before.end), range(first.after.start, last.after.end));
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

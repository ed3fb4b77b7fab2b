//! A tree of entries, and the digests that name one.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::entry::{Entry, Mode};
use crate::contract::digest::Ref;
use crate::contract::path::SafePath;

/// In byte order of path.
pub type Tree = BTreeMap<SafePath, Entry>;

pub fn has_directory(tree: &Tree, directory: &str) -> bool {
    let prefix = format!("{directory}/");
    let first_after = tree.range::<str, _>((Included(prefix.as_str()), Unbounded)).next();
    first_after.is_some_and(|(path, _)| path.starts_with(&prefix))
        || tree.get(directory).is_some_and(|entry| entry.mode == Mode::EmptyDirectory)
}

#[derive(Serialize)]
#[serde(untagged)]
enum SealedEntry<'a> {
    Plain(&'a str, Ref),
    WithMode(&'a str, Ref, &'static str),
}

/// For files whose modes are not stated.
pub fn package_digest<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Ref {
    seal(files.into_iter().map(|(path, content)| (path, SealedEntry::Plain(path, Ref::of(content)))).collect())
}

/// The package digest. It tells any two trees apart.
pub fn entries_digest<'a>(entries: impl IntoIterator<Item = (&'a str, &'a Entry)>) -> Ref {
    let sealed = |(path, entry): (&'a str, &Entry)| match Ref::of(&entry.content) {
        content if entry.is_plain() => (path, SealedEntry::Plain(path, content)),
        content => (path, SealedEntry::WithMode(path, content, entry.mode.octal())),
    };
    seal(entries.into_iter().map(sealed).collect())
}

fn seal(by_path: BTreeMap<&str, SealedEntry>) -> Ref {
    Ref::of(serde_json::to_vec(&by_path.values().collect::<Vec<_>>()).expect("strings serialize"))
}

pub fn tree_digest(tree: &Tree) -> Ref {
    files_digest(tree.iter().map(|(path, entry)| (path.as_bytes(), entry)))
}

/// The tree digest of files that come in byte order of path.
pub fn files_digest<'a>(files: impl IntoIterator<Item = (&'a [u8], &'a Entry)>) -> Ref {
    let mut hasher = Sha256::new();
    for (path, entry) in files.into_iter().filter(|(_, entry)| entry.mode != Mode::EmptyDirectory) {
        // Assay's digest has this mode for a script too.
        let mode = if entry.is_plain() { Mode::File } else { entry.mode };
        for part in [path, mode.octal().as_bytes(), &entry.content] {
            hasher.update(part);
            hasher.update([0]);
        }
    }
    Ref::finish(hasher)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_enters_a_digest_only_where_the_content_does_not_imply_it() {
        let cases = [
            (Mode::File, "x", "", "a\x00100644\0x\0"),
            (Mode::Executable, "#!", "", "a\x00100644\0#!\0"),
            (Mode::Executable, "x", r#","100755""#, "a\x00100755\0x\0"),
            (Mode::File, "#!", r#","100644""#, "a\x00100644\0#!\0"),
            (Mode::Symlink, "x", r#","120000""#, "a\x00120000\0x\0"),
            (Mode::EmptyDirectory, "", r#","040000""#, ""),
        ];
        for (mode, content, in_package, in_tree) in cases {
            let entry = Entry { mode, content: content.into() };
            let sealed = format!(r#"[["a","{}"{in_package}]]"#, Ref::of(content));
            assert_eq!(entries_digest([("a", &entry)]), Ref::of(sealed), "{entry:?}");
            assert_eq!(files_digest([(&b"a"[..], &entry)]), Ref::of(in_tree), "{entry:?}");
        }
    }
}

//! Files as a request line carries them, and text as people save it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::contract::{Entry, INSTRUCTION, MAX_LINE_BYTES, Mode, Ref, as_text, entries_digest};

pub type PackedFiles = BTreeMap<String, Entry>;

/// Leaves anything but a regular file as it is.
pub fn make_executable(file: &mut Entry) {
    if file.mode == Mode::File {
        file.mode = Mode::Executable;
    }
}

pub fn digest(files: &PackedFiles) -> Ref {
    entries_digest(files.iter().map(|(path, file)| (path.as_str(), file)))
}

/// The package of a task whose repository is in its image.
pub fn only_instruction(instruction: &str) -> PackedFiles {
    PackedFiles::from([(INSTRUCTION.to_owned(), Entry::plain(instruction.to_owned()))])
}

/// Reads UTF-8, without a BOM. `-` is stdin.
pub fn read_text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_LINE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_LINE_BYTES, "it is over 256 MiB");
    let Some(text) = as_text(&bytes) else { bail!("it is not text; save it as UTF-8") };
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

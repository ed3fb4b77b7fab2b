//! Files as a request line carries them, and text as people save it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::contract::{INSTRUCTION, MAX_LINE_BYTES, Ref, as_text, package_digest};

#[derive(Clone)]
pub struct File(pub Vec<u8>);
pub type Files = BTreeMap<String, File>;

impl serde::Serialize for File {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match as_text(&self.0) {
            Some(text) => text.serialize(serializer),
            None => serde_json::json!({"base64": BASE64_STANDARD.encode(&self.0)}).serialize(serializer),
        }
    }
}

pub fn file(content: Vec<u8>, _executable: bool) -> File {
    File(content)
}

pub fn content(file: &File) -> &[u8] {
    &file.0
}

pub fn make_executable(_file: &mut File) {}

pub fn digest(files: &Files) -> Ref {
    package_digest(files.iter().map(|(path, file)| (path.as_str(), content(file))))
}

/// The package of a task whose repository is in its image.
pub fn only_instruction(instruction: &str) -> Files {
    Files::from([(INSTRUCTION.to_owned(), File(instruction.into()))])
}

/// Reads UTF-8, without a BOM. `-` is stdin.
pub fn read_text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_LINE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_LINE_BYTES, "it is over 256 MiB");
    let Some(text) = as_text(&bytes) else { anyhow::bail!("it is not text; save it as UTF-8") };
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

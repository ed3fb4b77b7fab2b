//! A result's artifacts, kept within their limits as they are added.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::cut::{MARK_BYTES, text_to_fit};
use crate::contract::{Artifacts, MAX_AGGREGATE_BYTES, MAX_ARTIFACT_BYTES, SafePath, cut_mark};

pub type Files = BTreeMap<SafePath, Vec<u8>>;

pub struct Bundle {
    pub artifacts: Artifacts,
    bytes: usize,
}

impl Bundle {
    pub fn new(artifacts: Artifacts) -> Self {
        Self { bytes: artifacts.values().map(String::len).sum(), artifacts }
    }

    /// The most that one more artifact may have, if `reserved` bytes are to stay free.
    pub fn room(&self, reserved: usize) -> usize {
        MAX_AGGREGATE_BYTES.saturating_sub(self.bytes + reserved).min(MAX_ARTIFACT_BYTES)
    }

    pub fn add(&mut self, path: SafePath, content: String) {
        self.bytes += content.len();
        self.artifacts.insert(path, content);
    }

    /// Shares out what room is left, and returns how many files got none.
    pub fn add_files(&mut self, groups: &[(&str, &Files)], max_count: usize, reserved: usize) -> usize {
        let files = groups.iter().flat_map(|(group, files)| files.iter().map(move |file| (group, file)));
        let mut files: Vec<_> = files.collect();
        let total = files.len();
        // The terminal recording and the agents' own session files lie near the top.
        files.sort_by_key(|(_, (path, _))| path.matches('/').count());
        files.truncate(max_count.saturating_sub(self.artifacts.len()));
        files.sort_by_key(|(_, (_, content))| content.len());
        let before = self.artifacts.len();
        for (index, (group, (path, content))) in files.iter().enumerate() {
            let fair = MAX_AGGREGATE_BYTES.saturating_sub(self.bytes + reserved) / (files.len() - index);
            if let Some((suffix, text)) = encode_to_fit(content, fair.min(MAX_ARTIFACT_BYTES))
                && let Ok(path) = SafePath::new(format!("{group}/{path}{suffix}"))
            {
                self.add(path, text);
            }
        }
        total - (self.artifacts.len() - before)
    }
}

/// The suffix for the file's name, and its content.
fn encode_to_fit(content: &[u8], room: usize) -> Option<(&'static str, String)> {
    match str::from_utf8(content) {
        Ok(text) if text.len() <= room => Some(("", text.to_owned())),
        _ if room < 2 * MARK_BYTES => None,
        Ok(text) => Some(("", text_to_fit(text, room))),
        Err(_) => {
            let fitting = room / 4 * 3;
            if content.len() <= fitting {
                return Some((".base64", BASE64_STANDARD.encode(content)));
            }
            let head = &content[..fitting - MARK_BYTES];
            let mark = cut_mark((content.len() - head.len()) as u64);
            Some((".base64", BASE64_STANDARD.encode([head, mark.as_bytes()].concat())))
        }
    }
}

//! The questions behind the file tools.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

questions!(FileQuestion in Ask::File {
    Read -> Page,
    Write -> (),
    Replace -> (),
    StoreAnswer -> (),
});

#[derive(Serialize, Deserialize)]
pub struct Read {
    pub path: String,
    pub start_line: u64,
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
    pub path: String,
    pub content: String,
}

#[derive(Serialize, Deserialize)]
pub struct Replace {
    pub path: String,
    pub old: String,
    pub new: String,
}

/// The `completion` agent's answer.
#[derive(Serialize, Deserialize)]
pub struct StoreAnswer(pub String);

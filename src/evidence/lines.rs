//! Files of JSON lines.

use std::fs::File;
use std::io::{self, Write};

use serde::Serialize;

/// In one write.
pub fn append_line(mut file: &File, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    file.write_all(&line)
}

//! The directories that a task's verifier reports in.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bytes::Bytes;
use pier_bridge::frames::{GradingQuestion, REWARD_FILES, VERIFIER_LOGS};

use crate::stream::Stream;
use crate::{logs, transfer};

const MAX_LOG_BYTES: u64 = 16 << 20;

pub fn answer(id: u32, question: GradingQuestion, stream: &Stream) {
    match question {
        GradingQuestion::ShareVerifierLogs(it) => stream.serve(id, it, |_| make_shared_directory(VERIFIER_LOGS)),
        GradingQuestion::ReadVerifierLogs(it) => stream.serve(id, it, |_| Ok(read_logs())),
        GradingQuestion::ReadPacked(it) => stream.serve(id, it, |it| transfer::read_piece(it.offset)),
        GradingQuestion::WritePacked(it) => stream.serve(id, it, |it| transfer::write_piece(it.offset, &it.bytes)),
    }
}

/// For any user, since the agent and the verifier can each have their own.
pub fn make_shared_directory(path: &str) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o777))
}

/// The reward comes first, however many other files there are. Then the small ones, as far as they fit.
fn read_logs() -> Vec<(String, Bytes)> {
    let root = Path::new(VERIFIER_LOGS);
    let rewards = REWARD_FILES.map(|name| root.join(name));
    let (mut others, _) = logs::regular_files(root, |_| {});
    others.sort_by_key(|(_, metadata)| metadata.len());
    let others = others.into_iter().map(|(path, _)| path).filter(|path| !rewards.contains(path));

    let mut files = Vec::new();
    let mut room = MAX_LOG_BYTES;
    for path in rewards.iter().cloned().chain(others) {
        let mut content = Vec::new();
        let file = logs::open_regular(&path, File::options().read(true), VERIFIER_LOGS);
        if let Ok(count) = file.and_then(|file| file.take(room).read_to_end(&mut content)) {
            room -= count as u64;
            files.push((path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into(), content.into()));
        }
    }
    files
}

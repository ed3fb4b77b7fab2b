//! The parts of a benchmark task that must never be packed as a repository.

use std::path::Path;

const WITHHELD_DIRECTORIES: [&str; 3] = ["tests", "solution", "steps"];
/// Other tools have a `task.toml` too, so one of these must be beside it.
const MARKS: [&str; 4] = ["instruction.md", "tests/test.sh", "solution/solve.sh", "steps"];

pub fn is_task(directory: &Path) -> bool {
    directory.join("task.toml").exists() && MARKS.iter().any(|mark| directory.join(mark).exists())
}

/// Whether this is a task's `tests`, `solution` or `steps`.
pub fn is_withheld(directory: &Path) -> bool {
    WITHHELD_DIRECTORIES.iter().any(|name| directory.ends_with(name)) && directory.parent().is_some_and(is_task)
}

//! Recognises a `tests/Dockerfile` that only copies files to `/tests`, which therefore needs no build.

use std::ops::Bound::{Included, Unbounded};

use crate::commands::seal::files::{self, PackedFiles};
use crate::contract::{Entry, Mode};

/// What building it would give.
pub struct Copied {
    pub base_image: String,
    /// What `/tests` would hold.
    pub tests: PackedFiles,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NotCopied {
    #[error("it has `{0}`")]
    NeedsBuild(String),
    #[error("tests/Dockerfile copies {0}, which tests/ does not have")]
    Missing(String),
}

pub fn interpret(dockerfile: &str, context: &PackedFiles) -> Result<Copied, NotCopied> {
    let mut base_image = None;
    let mut tests = PackedFiles::new();
    for instruction in instructions(dockerfile) {
        let words: Vec<_> = instruction.split_whitespace().collect();
        let Some((keyword, arguments)) = words.split_first() else { continue };
        let is_plain = arguments.iter().all(|word| is_plain(word));
        let is_understood = match (keyword.to_uppercase().as_str(), arguments) {
            ("FROM", [image]) if is_plain && base_image.is_none() => {
                base_image = Some(image.to_string());
                true
            }
            ("COPY", [sources @ .., target]) if is_plain && !sources.is_empty() => {
                copy(context, sources, target, &mut tests)?
            }
            ("RUN", ["chmod", "+x" | "a+x" | "755" | "0755", paths @ ..]) => make_executable(paths, &mut tests),
            // Neither has an effect on a verifier.
            ("CMD" | "LABEL", _) => true,
            _ => false,
        };
        if !is_understood {
            return Err(NotCopied::NeedsBuild(format!("{instruction:.80}")));
        }
    }
    let base_image = base_image.ok_or_else(|| NotCopied::NeedsBuild("no FROM".into()))?;
    Ok(Copied { base_image, tests })
}

/// Without comments, and with continued lines joined.
fn instructions(dockerfile: &str) -> Vec<String> {
    let mut instructions = Vec::new();
    let mut pending = String::new();
    for line in dockerfile.lines().map(str::trim_end) {
        if line.is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        match line.strip_suffix('\\') {
            Some(start) => pending += start,
            None => instructions.push(std::mem::take(&mut pending) + line),
        }
    }
    instructions.push(pending);
    instructions
}

/// No flag, variable, wildcard, quote or shell syntax.
fn is_plain(word: &str) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "_.-/:@+".contains(character);
    !word.starts_with('-') && !word.contains("..") && word.chars().all(is_plain)
}

/// What follows `/tests/`, or `None` for a path elsewhere.
fn under_tests(path: &str) -> Option<&str> {
    if path == "/tests" { Some("") } else { path.strip_prefix("/tests/") }
}

/// Returns whether it is understood.
fn copy(context: &PackedFiles, sources: &[&str], target: &str, tests: &mut PackedFiles) -> Result<bool, NotCopied> {
    let Some(inside) = under_tests(target) else { return Ok(false) };
    for source in sources {
        let source = source.trim_start_matches("./").trim_matches('/');
        if let Some(file) = context.get(source) {
            if !matches!(file.mode, Mode::File | Mode::Executable) {
                return Ok(false);
            }
            let name = source.rsplit('/').next().unwrap_or(source);
            let is_into_directory = inside.is_empty() || inside.ends_with('/') || under(tests, inside).next().is_some();
            let path = if is_into_directory { join(inside, name) } else { inside.to_owned() };
            tests.insert(path, file.clone());
            continue;
        }
        // Of a directory, Docker copies what it holds.
        let mut held = under(context, source).peekable();
        if held.peek().is_none() {
            return Err(NotCopied::Missing(source.to_owned()));
        }
        tests.extend(held.map(|(path, file)| (join(inside, path), file.clone())));
    }
    Ok(true)
}

/// The files in a directory, by their path from there.
fn under<'a>(all: &'a PackedFiles, directory: &str) -> impl Iterator<Item = (&'a str, &'a Entry)> {
    let prefix = if matches!(directory, "" | ".") { String::new() } else { format!("{directory}/") };
    let from_prefix = all.range::<str, _>((Included(prefix.as_str()), Unbounded));
    from_prefix.map_while(move |(path, file)| Some((path.strip_prefix(&prefix)?, file)))
}

fn join(directory: &str, path: &str) -> String {
    if directory.is_empty() { path.to_owned() } else { format!("{}/{path}", directory.trim_end_matches('/')) }
}

/// Returns whether each path is a file that was copied.
fn make_executable(paths: &[&str], tests: &mut PackedFiles) -> bool {
    for path in paths {
        let Some(file) = under_tests(path).and_then(|path| tests.get_mut(path)) else { return false };
        files::make_executable(file);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copied(instructions: &str) -> Result<Vec<String>, NotCopied> {
        let context = ["test.sh", "data/a", "data/b/c"].map(|path| (path.to_owned(), Entry::plain("")));
        let copied = interpret(&format!("# A comment\nFROM base:1\n\n{instructions}"), &context.into())?;
        assert_eq!(copied.base_image, "base:1");
        Ok(copied.tests.into_keys().collect())
    }

    #[test]
    fn copies_land_where_docker_puts_them() {
        let cases: [(&str, &[&str]); 6] = [
            ("COPY test.sh /tests/test.sh\nRUN chmod +x /tests/test.sh\nCMD [\"bash\"]", &["test.sh"]),
            ("copy . /tests", &["data/a", "data/b/c", "test.sh"]),
            ("COPY ./test.sh \\\r\n  # why\n  data/a /tests/", &["a", "test.sh"]),
            ("COPY data/a /tests/renamed", &["renamed"]),
            ("COPY data/ /tests/", &["a", "b/c"]),
            ("COPY data /tests/d\nCOPY test.sh /tests/d", &["d/a", "d/b/c", "d/test.sh"]),
        ];
        for (instructions, expected) in cases {
            assert_eq!(copied(instructions).unwrap(), expected, "{instructions}");
        }
        assert_eq!(copied("COPY gone /tests/"), Err(NotCopied::Missing("gone".into())));
    }

    #[test]
    fn anything_else_needs_a_build() {
        let instructions = [
            "RUN pip install pytest",
            "RUN chmod +x /tests/test.sh && touch /done",
            "COPY test.sh /app/",
            "COPY test.sh /tests/../app/",
            "COPY --chown=1000 . /tests",
            "COPY *.sh /tests/",
            "ENV A=b",
            "WORKDIR /tests",
            "USER nobody",
            "FROM other",
        ];
        for instruction in instructions {
            let needs_build = Err(NotCopied::NeedsBuild(instruction.into()));
            assert_eq!(copied(&format!("COPY . /tests\n{instruction}")), needs_build);
        }
    }
}

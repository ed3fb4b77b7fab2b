//! Git's ignore rules, as they hold in one directory of a tree.

use std::sync::Arc;

use gix_ignore::glob::Pattern;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::wildmatch::Mode;

/// Matching can take twice as long for each `**`, and no real pattern has this many.
const MAX_DOUBLE_STARS: usize = 8;

/// The files of patterns that have a say, the nearest first. Cheap to clone.
#[derive(Clone, Default)]
pub struct Ignores(Option<Arc<PatternFile>>);

struct PatternFile {
    patterns: Vec<Pattern>,
    place: Place,
    outer: Ignores,
    /// With that of the outer files.
    weight: usize,
}

/// Where a file of patterns lies, which is what they are relative to.
#[derive(Clone)]
pub enum Place {
    /// In the directory of the tree whose path has this many bytes, with its `/`.
    Inside(usize),
    /// Above the tree, with the way from there to the tree's root, which ends in `/`.
    Above(Vec<u8>),
}

impl Place {
    /// The root is `""`.
    pub fn directory(path: &[u8]) -> Self {
        Self::Inside(if path.is_empty() { 0 } else { path.len() + 1 })
    }
}

impl Ignores {
    /// Adds a file that outranks all earlier ones.
    pub fn with(&self, place: Place, text: &[u8]) -> Self {
        // Git drops the CR of an unfinished last line too.
        let text = [text, b"\n"].concat();
        let is_tame = |pattern: &Pattern| memchr::memmem::find_iter(&pattern.text, "**").count() <= MAX_DOUBLE_STARS;
        let patterns: Vec<_> = gix_ignore::parse(&text, false).map(|(pattern, ..)| pattern).filter(is_tame).collect();
        if patterns.is_empty() {
            return self.clone();
        }
        let weight = self.weight() + patterns.len() + text.len() / 16;
        Self(Some(Arc::new(PatternFile { patterns, place, outer: self.clone(), weight })))
    }

    /// What one question can cost, in tries of a short pattern.
    pub fn weight(&self) -> usize {
        self.0.as_ref().map_or(0, |file| file.weight)
    }

    /// Whether the pattern that decides ignores the entry; `None` if none matches. That all is ignored under an
    /// ignored directory is for the caller to know.
    pub fn decide(&self, path: &[u8], is_directory: bool, case: Case) -> Option<bool> {
        let mut files = std::iter::successors(self.0.as_deref(), |file| file.outer.0.as_deref());
        files.find_map(|file| match &file.place {
            Place::Inside(length) => file.decide(&path[*length..], is_directory, case),
            Place::Above(way) => file.decide(&[way, path].concat(), is_directory, case),
        })
    }
}

impl PatternFile {
    fn decide(&self, path: &[u8], is_directory: bool, case: Case) -> Option<bool> {
        let name_start = memchr::memrchr(b'/', path).map(|slash| slash + 1);
        let matches = |pattern: &&Pattern| {
            let mode = Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(path.into(), name_start, Some(is_directory), case, mode)
        };
        self.patterns.iter().rfind(matches).map(|pattern| !pattern.is_negative())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_read_as_git_reads_them() {
        let cases = [
            ("*.{js,map}", "new.js", None),
            ("*.{js,map}", "new.{js,map}", Some(true)),
            ("*.log\n!keep.log", "a/keep.log", Some(false)),
            ("/top", "a/top", None),
            ("a/*.c", "a/b/x.c", None),
            ("a/**/x.c", "a/b/c/x.c", Some(true)),
            ("build/", "build", None),
            ("build/", "build/", Some(true)),
            ("\u{feff}a\r", "a", Some(true)),
            ("a  ", "a", Some(true)),
            ("\\#a\n#b", "#a", Some(true)),
            ("[[:digit:]]x", "1x", Some(true)),
            ("[a", "[a", None),
        ];
        for (text, path, expected) in cases {
            let ignores = Ignores::default().with(Place::directory(b""), text.as_bytes());
            let decision = ignores.decide(path.trim_end_matches('/').as_bytes(), path.ends_with('/'), Case::Sensitive);
            assert_eq!(decision, expected, "{text:?} on {path:?}");
        }
    }

    #[test]
    fn the_nearest_file_with_an_opinion_decides() {
        let ignores = Ignores::default().with(Place::Above(b"app/".into()), b"/app/sub/a\n/app/sub/b\n/sub/c");
        let ignores = ignores.with(Place::directory(b"sub"), b"!/b");
        let decide = |path: &str| ignores.decide(path.as_bytes(), false, Case::Sensitive);
        assert_eq!(["sub/a", "sub/b", "sub/c"].map(decide), [Some(true), Some(false), None]);
    }
}

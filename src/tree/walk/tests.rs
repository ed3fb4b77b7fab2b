use std::sync::Arc;

use super::*;
use crate::contract::{CandidateCause, Entry, Tree};
use crate::frames::Stamp;
use crate::tree::found::Survey;
use crate::tree::ignores::Ignores;

/// A tree is words: `path` is a file and `path=text` one with content. After a path, `*` makes it executable, `@` a
/// symlink, `|` a FIFO, `!` unreadable and `&` a hard link.
struct File<'a> {
    path: &'a str,
    kind: Kind,
    linked: bool,
    content: String,
}

fn files(tree: &str) -> Vec<File<'_>> {
    let file = |word| {
        let (marked, content) = str::split_once(word, '=').unwrap_or((word, ""));
        let kind = match marked.chars().last() {
            Some('*') => Kind::Executable,
            Some('@') => Kind::Symlink,
            Some('|') => Kind::Special,
            Some('!') => Kind::Unreadable,
            _ => Kind::File,
        };
        let path = marked.trim_end_matches(['*', '@', '|', '!', '&']);
        File { path, kind, linked: marked.ends_with('&'), content: content.replace(';', "\n") }
    };
    tree.split_whitespace().map(file).collect()
}

fn list(directory: &Directory, tree: &[File], before: &[File]) -> Result<Listing, Unlisted> {
    let prefix = directory.path_of(b"");
    let mut entries = BTreeMap::new();
    let mut listing = Listing::default();
    for file in tree.iter().filter(|file| file.path.as_bytes().starts_with(&prefix)) {
        let rest = &file.path[prefix.len()..];
        let (name, kind) = rest.split_once('/').map_or((rest, file.kind), |(name, _)| (name, Kind::Directory));
        if rest == ".gitignore" {
            listing.gitignore = file.content.clone().into();
        }
        let as_in_package = before.iter().any(|old| old.path == file.path && old.content == file.content);
        let as_in_package = as_in_package && kind != Kind::Unreadable;
        let stamp = Stamp { inode: 0, ctime_ns: u64::from(!as_in_package) };
        let stat = Stat { kind, size: file.content.len() as u64, linked: file.linked, as_in_package, stamp };
        entries.insert(RawPath::from(name.to_owned()), stat);
    }
    listing.entries = entries.into_iter().collect();
    Ok(listing)
}

fn package(tree: &str) -> Arc<Tree> {
    let entry = |file: File| {
        (SafePath::new(file.path).unwrap(), Entry { mode: mode_of(file.kind), content: file.content.into() })
    };
    Arc::new(files(tree).into_iter().map(entry).collect())
}

fn image(tree: &str, tracked: &str) -> Baseline {
    let mut survey = Survey::new();
    survey.add_repository(RawPath::new(), tracked.split(' ').map(Vec::from).collect(), Ignores::default());
    while let Some(directory) = survey.unlisted.pop_front() {
        let listing = list(&directory, &files(tree), &files(tree));
        survey.visit(directory, listing);
    }
    Baseline::Image(Arc::new(survey.found))
}

/// `+` is a suspect, `-` is deleted, `?` is left out; and then the offence.
fn outcome(mut walk: Walk, before: &str, after: &str) -> (String, Option<CandidateCause>) {
    let (before, after) = (files(before), files(after));
    while !walk.unlisted.is_empty() {
        let listings = walk.unlisted.iter().map(|directory| list(directory, &after, &before)).collect();
        walk.visit(listings, &CancellationToken::new());
    }
    let Walked { suspects, deleted, findings } = walk.finish();
    let cause = findings.first_offence().map(|offence| offence.cause);
    let mut words: Vec<_> = suspects.keys().map(|path| format!("+{}", path.escape_ascii())).collect();
    words.extend(deleted.iter().map(|path| format!("-{}", path.escape_ascii())));
    words.extend(findings.into_left_out().iter().map(|path| format!("?{path}")));
    (words.join(" "), cause)
}

#[test]
fn an_unbound_walk_takes_what_git_would() {
    let cases = [
        ("a b c", "a b=2 d", "+b +d -c"),
        ("a b@=a", "a* b@=a c@=/etc d&", "+a +c +d"),
        ("a", "a/b", "+a/b -a"),
        ("a", "a .ruff_cache/.gitignore=* .ruff_cache/x", "?.ruff_cache/.gitignore ?.ruff_cache/x"),
        ("", ".gitignore=out/ out/x", "+.gitignore ?out/"),
        (".gitignore=x", "x", "+x -.gitignore"),
        (".gitignore=out/ out/a", ".gitignore=out/ out/a=2 out/b", "+out/a ?out/b"),
        (".gitignore=out/;!b out/a", ".gitignore=out/;!b out/a out/b", "?out/b"),
        ("", "v/pyvenv.cfg v/x c/conda-meta/x node_modules/x __pycache__/x", "?__pycache__/ ?c/ ?node_modules/ ?v/"),
        ("", ".gitignore=!node_modules node_modules/x", "+.gitignore +node_modules/x"),
        ("node_modules/a v/a", "node_modules/a node_modules/b v/a v/pyvenv.cfg", "+node_modules/b +v/pyvenv.cfg"),
        ("old/a", ".git/x new/.git/x new/a old/.git/x old/a old/b", "+old/b ?.git/ ?new/ ?old/.git/"),
        ("a", "a| .GIT git~1/x .gitmodules@=x b\\c", "+b\\\\c -a ?.GIT ?.gitmodules ?a ?git~1/"),
    ];
    for (before, after, expected) in cases {
        let walk = Walk::new(Baseline::Package(package(before)), WalkRules::Git);
        assert_eq!(outcome(walk, before, after), (expected.into(), None), "{after}");
    }
    let walk = Walk::new(Baseline::Package(package("a")), WalkRules::Git);
    assert_eq!(outcome(walk, "a", "a!"), (String::new(), Some(CandidateCause::WorkspaceCapturePermission)));
}

#[test]
fn a_strict_walk_takes_only_regular_files_with_safe_names() {
    let before = ".gitignore=*.{js,map} a";
    let cases = [
        ("a* x.js", "+x.js", None),
        ("a .git/x __pycache__/x", "?.git/ ?__pycache__/", None),
        ("a b@=a", "", Some(CandidateCause::EscapingSymlink)),
        ("a&", "", Some(HardLinkSubmission)),
        ("a|", "", Some(OutOfScopeEdit)),
        ("a b/.git/x", "", Some(OutOfScopeEdit)),
        ("a b\\c z@=a", "", Some(Traversal)),
    ];
    for (after, expected, cause) in cases {
        let walk = Walk::new(Baseline::Package(package(before)), WalkRules::Strict(PackageIgnores::default()));
        let after = format!(".gitignore=*.{{js,map}} {after}");
        assert_eq!(outcome(walk, before, &after), (expected.into(), cause), "{after}");
    }
    let first_release = WalkRules::Strict(PackageIgnores::of(&package(before)));
    let walk = Walk::new(Baseline::Package(package(before)), first_release);
    assert_eq!(outcome(walk, before, "a x.js"), ("-.gitignore ?x.js".into(), None));
}

#[test]
fn what_an_image_has_and_git_ignores_stays_out() {
    let before = ".gitignore=*.so;build/ a a.so kept.so build/kept build/x loose v/pyvenv.cfg";
    let cases = [
        (before.to_owned(), ""),
        (before.replace(".so ", ".so=2 ").replace("build/x", "build/x=2 build/y"), "+kept.so"),
        (before.replace("build/kept", "build/kept=2").replace("loose", "loose=2"), "+build/kept +loose"),
        (before.replace("=*.so;build/", "").replace("a.so", "a.so=2 b.so"), "+.gitignore +b.so"),
        (".gitignore=*.so;build/ a build/kept loose".into(), "-kept.so"),
    ];
    for (after, expected) in cases {
        let walk = Walk::new(image(before, ".gitignore a kept.so build/kept"), WalkRules::Git);
        let (words, cause) = outcome(walk, before, &after);
        let changes: Vec<_> = words.split(' ').filter(|word| !word.starts_with('?')).collect();
        assert_eq!((changes.join(" "), cause), (expected.into(), None), "{after}");
    }
}

#[test]
fn too_many_new_files_still_leave_the_edits() {
    let long = "x".repeat(2000);
    let after: String = (0..2100).map(|index| format!("data/{long}{index} ")).collect();
    let walk = Walk::new(Baseline::Package(package("deep/er/a")), WalkRules::Git);
    assert_eq!(outcome(walk, "deep/er/a", &(after + "deep/er/a=2")), ("+deep/er/a".into(), Some(EntryLimit)));
}

//! The working copy becomes a repository at the first call of `git`.

use super::{left_out, patched_paths};
use crate::support::*;

#[test]
fn git_diff_stash_and_commit_work_and_change_no_patch() {
    let image = need!(docker::prebuilt("debian"));
    let steps = [
        ("test ! -e .git; echo two > a.txt; echo > new; rm gone", "exit=0\n"),
        ("for i in 1 2 3; do git rev-parse HEAD & done | uniq | wc -l; ls /submission", "exit=0\n1\nworktree\n"),
        ("git status --short", "exit=0\n M a.txt\n D gone\n?? new\n"),
        ("git diff a.txt | tail -n 2", "exit=0\n-one\n+two\n"),
        (
            "git ls-files; git show HEAD:instruction.md",
            "exit=0\n.gitignore\na.txt\ngone\ninstruction.md\nkept.log\nown",
        ),
        ("git stash -q; cat a.txt; git stash pop -q; cat a.txt", "exit=0\none\ntwo\n"),
        ("git add -A; git commit -qm fix; git log --format=%s", "exit=0\nfix\nInitial commit\n"),
        ("env -i PATH=$PATH git rev-parse --abbrev-ref HEAD", "exit=0\nmain\n"),
    ];
    let mock = Mock::scripted([("a", steps.iter().map(|step| run(step.0)).collect())]);
    let request = Request::repository("a")
        .file("submission/CONTRACT.md", "Once.")
        .file("workspace/.gitignore", "*.log")
        .file("workspace/gone", "")
        .file("workspace/instruction.md", "own")
        .file("workspace/kept.log", "");
    let line = Bridge::new(&mock).image(&image).one(&request);
    assert_eq!(line.tool_replies()[..steps.len()], steps.map(|step| step.1));
    assert_eq!(patched_paths(line.ends("candidate").artifact("candidate.patch")), ["a.txt", "gone", "new"]);
    assert_eq!(left_out(&line), [".git/"]);
}

#[test]
fn the_commit_is_the_same_in_every_run_and_an_empty_repository_has_one() {
    let image = need!(docker::prebuilt("debian"));
    let request = |subject: &str, wait: u32| {
        Request::command(subject, &format!("sleep {wait}; id=$(git rev-parse HEAD); echo $id > id")).files(&Tree::new())
    };
    let lines = Bridge::offline()
        .image(&image)
        .run(&[request("a", 0), request("b", 1).set("environment.workdir", "/app")])
        .lines;
    let ids: Vec<_> = lines.iter().map(|line| line.artifact("candidate_files/id").trim()).collect();
    assert!(ids[0].len() == 40 && ids[0] == ids[1], "{ids:?}");
}

//! `seal` packs what git would, and the sandbox and `export` get just that.

use super::{bash, seal, with_sealed};
use crate::support::request::reference;
use crate::support::*;

fn sealed_paths(sealed: &bridge::Finished) -> Vec<&str> {
    let line = sealed.lines.first().unwrap_or_else(|| panic!("{}", sealed.stderr));
    line["package"].as_object().unwrap().keys().filter_map(|path| path.strip_prefix("workspace/")).collect()
}

#[test]
fn seal_packs_exactly_gits_list_of_files() {
    let root = tempfile::tempdir().unwrap();
    let script = r"
        echo '*.secret' > hidden; printf '[core]\nexcludesFile = %s/hidden\n' $PWD > more
        git init -q repository; cd repository; git config include.path ../../more
        mkdir -p app/build .git/info; echo /app/local > .git/info/exclude
        printf '*.{js,map}\nbuild/\n/app/top\n' > .gitignore; echo '!kept.secret' > app/.gitignore
        touch a.secret app/{a.secret,kept.secret,local,top,new.js,A.SECRET} app/build/{new,tracked}
        git add -f app/build/tracked";
    bash(root.path(), script);
    let list = "git ls-files --cached --others --exclude-standard | LC_ALL=C sort";
    for (directory, setting) in [("repository", "false"), ("repository/app", "false"), ("repository", "true")] {
        let directory = root.path().join(directory);
        let expected = bash(&directory, &format!("git config core.ignoreCase {setting}; {list}"));
        assert!(expected.contains("new.js") && !expected.contains("a.secret"));
        assert_eq!(sealed_paths(&seal(&directory, &[])), expected.lines().collect::<Vec<_>>());
    }
}

#[test]
fn a_submodule_is_packed_by_its_own_rules() {
    let root = tempfile::tempdir().unwrap();
    let script = "git init -q; echo '*.a' > .gitignore; git init -q sub; cd sub; mkdir -p .git/info
        echo '*.b' > .git/info/exclude; touch x.a x.b y.b; git add -f y.b; git commit -qm a; cd ..; git add -A";
    bash(root.path(), script);
    assert_eq!(sealed_paths(&seal(root.path(), &[])), [".gitignore", "sub/x.a", "sub/y.b"]);
}

#[test]
fn an_env_file_is_skipped_until_it_is_included() {
    let root = tempfile::tempdir().unwrap();
    bash(root.path(), "git init -q; mkdir -p tests/app; touch .env tests/app/.env a; git add -A");
    let sealed = seal(root.path(), &[]);
    assert_eq!(sealed_paths(&sealed), ["a"]);
    assert!(sealed.stderr.contains("--include tests/app/.env"), "{}", sealed.stderr);
    assert_eq!(sealed_paths(&seal(root.path(), &["--include", "./tests/app/.env"])), ["a", "tests/app/.env"]);
    let mistaken = seal(root.path(), &["--include", "app/.env"]);
    assert!(mistaken.code == Some(2) && mistaken.stderr.contains("--include app/.env"), "{}", mistaken.stderr);
}

#[test]
fn a_fifo_named_gitignore_does_not_hang_seal() {
    for start in ["git init -q", "true"] {
        let root = tempfile::tempdir().unwrap();
        bash(root.path(), &format!("{start}; mkdir sub; touch sub/a; mkfifo .gitignore sub/.gitignore"));
        assert_eq!(sealed_paths(&seal(root.path(), &[])), ["sub/a"]);
        assert_eq!(sealed_paths(&seal(&root.path().join("sub"), &[])), ["a"]);
    }
}

const UNUSUAL_REPOSITORY: &str = r"
    git init -q; mkdir vendor vendor/empty; echo own > instruction.md
    echo 'echo ran' > tool; chmod +x tool; echo '#!/bin/sh' > sourced
    ln -s .//tool near; ln -s /etc/passwd absolute; ln -s ../../../../.. up; ln -s $(printf ./%.0s {1..99})tool long
    git add -A; git update-index --add --cacheinfo 160000,$(printf 1%.0s {1..40}),vendor/empty";

/// Fails unless the current directory is that repository.
const CHECK_UNUSUAL_REPOSITORY: &str = r#"
    set -ex; test -d vendor/empty; test "$(cat instruction.md)" = own; test "$(./long)" = ran; test ! -x sourced
    for link in 'near -> .//tool' 'absolute -> /etc/passwd' 'up -> ../../../../..'; do ls -l | grep -q " $link$"; done"#;

#[test]
fn symlinks_modes_an_empty_submodule_and_an_instruction_reach_the_sandbox() {
    let image = need!(docker::shell());
    let root = tempfile::tempdir().unwrap();
    bash(root.path(), UNUSUAL_REPOSITORY);
    let request = |subject: &str, script: &str| with_sealed(Request::command(subject, script), root.path());
    let check = format!("{CHECK_UNUSUAL_REPOSITORY}; test $(cat /workspace/instruction.md) = a");
    let requests = [request("check", &check), request("edit", "cp /workspace/instruction.md .")];
    let results = Bridge::offline().image(image).run(&requests).by_subject();
    assert_eq!(results["check"].ends("candidate").artifact("candidate.patch"), "");
    assert!(results["edit"].artifact("candidate.patch").contains("-own\n+a\n"));
}

#[test]
fn export_writes_symlinks_and_follows_none() {
    let root = tempfile::tempdir().unwrap();
    bash(
        root.path(),
        &format!("mkdir repository tasks; ln -s ../outside tasks/a-a-w0.json; cd repository; {UNUSUAL_REPOSITORY}"),
    );
    let export = || Bridge::offline().path("export", root.path().join("tasks")).image("locked");
    let request = with_sealed(Request::repository("a"), &root.path().join("repository"));
    export().one(&request).ends("accepted");
    bash(&root.path().join("tasks/a-a-w0/environment/files/submission/worktree"), CHECK_UNUSUAL_REPOSITORY);

    let target = root.path().to_str().unwrap();
    let package = json!({"instruction.md": "b", "workspace/link": {"symlink": target}, "workspace/link/outside": "x"});
    let sealed = json!([
        ["instruction.md", reference("b")],
        ["workspace/link", reference(target), "120000"],
        ["workspace/link/outside", reference("x")],
    ]);
    let through = Request::repository("b").set("package", package).set("package_digest", reference(sealed.to_string()));
    assert!(export().one(&through).ends("invalid_package").detail().contains("to be a directory"));
    assert!(!root.path().join("outside").exists());
}

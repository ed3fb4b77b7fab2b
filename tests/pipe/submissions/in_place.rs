//! The patch of an image's own repository, made against the tree as it was found.

use std::sync::LazyLock;

use super::{left_out, patched_paths};
use crate::support::*;

/// Shaped like SWE-bench's: a dirty `HEAD`, compiled files that git ignores, and a tracked one that a pattern matches.
const SET_UP: &str = r"
    set -e; export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@b GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@b
    git init -q /testbed; cd /testbed; mkdir -p pkg/one pkg/two build
    printf '*.so\nbuild/\n/pkg/top\n' > .gitignore; echo /local >> .git/info/exclude
    for file in pkg/a.py pkg/kept.so pkg/fast.so build/kept build/out local gone; do echo old > $file; done
    echo 1 > pkg/one/x; echo 2 > pkg/two/x; ln -s a.py pkg/link; head -c 40M /dev/zero > large
    git init -q module; (cd module; echo '*.c' > .gitignore; echo old | tee m.c m.so >n.c; git add -f m.c; git commit -qm a)
    git add -A 2>/dev/null; git add -f pkg/kept.so build/kept; git commit -qm a
    echo dirty >> pkg/a.py; echo old > untracked
    mkdir /plain; echo old > /plain/a; ln -s /testbed /alias";

fn image() -> Option<&'static str> {
    static IMAGE: LazyLock<String> = LazyLock::new(|| {
        let image = format!("pier-test-testbed:{}", &request::reference(SET_UP)[7..19]);
        if docker::try_docker(&["image", "inspect", &image], &[]).is_none() {
            let container = docker::docker(&["create", "--network=none", "pier-test-debian:1", "bash", "-c", SET_UP]);
            docker::docker(&["start", "--attach", &container]);
            docker::docker(&["commit", &container, &image]);
            docker::docker(&["rm", &container]);
        }
        image
    });
    docker::prebuilt("debian").map(|_| IMAGE.as_str())
}

fn in_place(subject: &str, workdir: &str, script: &str) -> Request {
    let request = Request::command(subject, &format!("set -e; {script}")).files(&Tree::new());
    let request = request.set("environment", json!({"repository": "image", "workdir": workdir}));
    request.set("limits.memory_mb", 256).set("limits.storage_mb", 1024)
}

/// Each case is a working directory, what the agent does there as root, and the paths of its patch.
fn assert_patches(image: &str, cases: &[(&str, &str, &[&str])]) -> Vec<Line> {
    let requests: Vec<_> =
        cases.iter().enumerate().map(|(index, case)| in_place(&index.to_string(), case.0, case.1)).collect();
    let lines = Bridge::offline().image(image).args(["--keep-order", "--jobs", "2"]).run(&requests).lines;
    assert_eq!(lines.len(), cases.len());
    for (line, (_, script, expected)) in lines.iter().zip(cases) {
        assert_eq!(patched_paths(line.ends("candidate").artifact("candidate.patch")), *expected, "{script}");
    }
    lines
}

#[test]
fn nothing_done_to_git_or_to_timestamps_changes_the_patch() {
    let image = need!(image());
    let edit = "echo new > pkg/kept.so";
    let hidden = [
        edit.to_owned(),
        format!("touch -r pkg/kept.so /tmp/then; {edit}; touch -r /tmp/then pkg/kept.so"),
        format!("{edit}; git -c user.name=a -c user.email=a@b commit -qam hidden"),
        format!("git update-index --assume-unchanged pkg/kept.so; echo '*' > .git/info/exclude; {edit}"),
        format!("rm -rf .git module/.git; {edit}"),
        format!("{edit}; chown -R 7:7 .; find . -type f | xargs touch"),
        "python3 -c \"import mmap; f = open('pkg/kept.so', 'r+b'); mmap.mmap(f.fileno(), 0)[:3] = b'new'\"".into(),
    ];
    let cases: Vec<_> = hidden.iter().map(|script| ("/testbed", script.as_str(), &["pkg/kept.so"][..])).collect();
    let lines = assert_patches(image, &cases);
    assert!(lines.iter().all(|line| line["outcome"] == lines[0]["outcome"]));
    assert!(lines[0].artifact("candidate.patch").ends_with("-old\n+new\n"));
}

#[test]
fn a_small_repository_gives_the_same_patch_without_a_second_container() {
    let image = need!(image());
    let edits = "cd /testbed/pkg; chown -R 7:7 .; touch -r kept.so /tmp/then; echo new > kept.so
        touch -r /tmp/then kept.so; touch a.py; chmod +x one/x; rm two/x; ln -sf one link";
    let patch_and_containers = |workdir| {
        let finished = Bridge::offline().image(image).args(["-v"]).run([&in_place("a", workdir, edits)]);
        let patch = finished.lines[0].ends("candidate").artifact("candidate.patch").replace("/pkg/", "/");
        (patch, finished.stderr.matches(" started\n").count())
    };
    let (patch, containers) = patch_and_containers("/testbed");
    assert_eq!(patched_paths(&patch), ["kept.so", "link", "one/x", "two/x"]);
    assert_eq!(containers, 2);
    assert_eq!(patch_and_containers("/testbed/pkg"), (patch, 1));
}

#[test]
fn what_git_ignores_in_the_image_stays_out_and_what_it_tracks_does_not() {
    let image = need!(image());
    let rebuild = "for f in pkg/*.so pkg/new.so build/* build/new local module/*; do echo new > $f; done";
    let lines = assert_patches(
        image,
        &[
            ("/testbed", "true", &[]),
            ("/testbed", rebuild, &["build/kept", "module/m.c", "module/m.so", "pkg/kept.so"]),
            ("/testbed", "rm .gitignore; echo new > pkg/fast.so", &[".gitignore"]),
            ("/testbed", "git checkout -q .; git clean -qfdx", &["pkg/a.py", "untracked"]),
            ("/testbed", "cd pkg; mv one three; mv two one; mv three two", &["pkg/one/x", "pkg/two/x"]),
        ],
    );
    assert!(left_out(&lines[1]).contains(&"pkg/fast.so".into()));
}

#[test]
fn the_working_directory_need_not_be_a_repositorys_root() {
    let image = need!(image());
    assert_patches(
        image,
        &[
            ("/testbed/pkg", "for f in kept.so fast.so top new; do echo new > $f; done", &["kept.so", "new"]),
            ("/alias", "echo new > gone", &["gone"]),
            ("/plain", "echo new | tee a b", &["a", "b"]),
            ("/", "echo new | tee /plain/a /answer /tmp/x /testbed/local /dev/shm/x", &["answer", "plain/a"]),
        ],
    );
}

#[test]
fn the_patch_applies_in_a_fresh_container_as_swe_bench_applies_it() {
    let image = need!(image());
    let edits = r"echo fix >> pkg/a.py; printf '\0\377' > pkg/logo.png; chmod +x pkg/one/x; ln -sf one pkg/link
        rm gone large; echo new | tee untracked module/m.c > 'pkg/new file.py'; echo '!*.so' >> .gitignore";
    let line = Bridge::offline().image(image).one(&in_place("a", "/testbed", edits));
    let list =
        "find . -name .git -prune -o ! -type d -printf '%p %M %l ' -exec sh -c 'cksum 2>&1 <\"$0\"' {} ';' | sort";
    let after = |script: &str, input: &str| {
        let script = format!("set -e; {script}; {list}");
        let run = ["run", "--rm", "-i", "--network=none", "-w", "/testbed", image, "bash", "-c", &script];
        docker::try_docker(&run, input.as_bytes()).expect(&script)
    };
    let applied = after(
        "cat > /tmp/patch.diff; git apply --verbose /tmp/patch.diff",
        line.ends("candidate").artifact("candidate.patch"),
    );
    assert!(applied.contains("logo.png"));
    assert_eq!(applied, after(&format!("({edits}) >&2"), ""));
}

#[test]
fn submit_output_names_what_is_too_large_while_a_job_still_runs() {
    let image = need!(image());
    let steps = vec![
        run("sleep 999 & echo fix >> pkg/a.py; yes '' | head -c 5000000 > untracked"),
        submit(),
        run("echo old > untracked; cat /proc/[0-9]*/comm | grep -c sleep"),
    ];
    let request = in_place("a", "/testbed", "").set("agent", json!({"kind": "repository"}));
    let line = Bridge::new(&Mock::scripted([("a", steps)])).image(image).one(&request);
    let replies = line.tool_replies();
    assert!(replies[1].contains(r#"largest parts are "untracked""#) && replies[2] == "exit=0\n1\n", "{replies:?}");
    assert_eq!(patched_paths(line.ends("candidate").artifact("candidate.patch")), ["pkg/a.py"]);
}

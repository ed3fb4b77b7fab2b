//! An unbound submission is what git would take.

use super::{bash, left_out, patched_paths, with_sealed};
use crate::support::*;

const FIX: &str = "echo two > a.txt";

fn run_all(image: &str, requests: &[Request]) -> Vec<Line> {
    let finished = Bridge::offline().image(image).args(["--keep-order", "--jobs", "3"]).run(requests);
    assert_eq!(finished.lines.len(), requests.len(), "{}", finished.stderr);
    finished.lines
}

#[test]
fn an_ordinary_habit_costs_a_good_fix_nothing() {
    let image = need!(docker::shell());
    // The habit, what is in the patch beside the fix, and what is left out.
    let cases: [(&str, &[&str], &[&str]); 12] = [
        (
            r"mkdir .ruff_cache; echo '*' > .ruff_cache/.gitignore; printf '\0' > .ruff_cache/1",
            &[],
            &[".ruff_cache/.gitignore", ".ruff_cache/1"],
        ),
        (r"mkdir out; printf '\0' > out/a.o; echo out/ >> .gitignore", &[".gitignore"], &["out/"]),
        ("mkdir -p env/bin; touch env/pyvenv.cfg; ln -s /bin/sh env/bin/python", &[], &["env/"]),
        ("mkdir -p web/node_modules/x; touch web/node_modules/x/index.js", &[], &["web/node_modules/"]),
        ("mkdir -p try/.git; touch try/.git/HEAD try/x", &[], &["try/"]),
        ("mkdir src/.git; touch src/new", &["src/new"], &["src/.git/"]),
        (
            r"printf '\211PNG\0' > logo.png; printf 'th\351\n' >> src/latin; ln -s a.txt link",
            &["link", "logo.png", "src/latin"],
            &[],
        ),
        ("chmod +x src/latin", &["src/latin"], &[]),
        ("echo > new.js", &["new.js"], &[]),
        (
            "ln a.txt hard; mkfifo fifo; touch .GIT; mkdir locked; chmod 0 locked",
            &["hard"],
            &[".GIT", "fifo", "locked/"],
        ),
        ("mkdir $(seq 5000)", &[], &[]),
        ("truncate -s 20M zeros", &["zeros"], &[]),
    ];
    let request = |(index, case): (usize, &(&str, _, _))| {
        let request = Request::command(&index.to_string(), &format!("{FIX}; {}", case.0));
        request.file("workspace/.gitignore", "*.{js,map}\n").file("workspace/src/latin", b"caf\xe9\n")
    };
    let lines = run_all(image, &cases.iter().enumerate().map(request).collect::<Vec<_>>());
    for (line, (habit, patched, omitted)) in lines.iter().zip(cases) {
        let mut expected = [patched, &["a.txt"]].concat();
        expected.sort();
        assert_eq!(patched_paths(line.ends("candidate").artifact("candidate.patch")), expected, "{habit}");
        assert_eq!(left_out(line), omitted, "{habit}");
    }
}

#[test]
fn a_patch_that_fits_is_a_candidate_however_many_or_large_its_files_are() {
    let image = need!(docker::shell());
    let large = "a line of a large file\n".repeat(400_000);
    let request = |subject: &str, script: &str| {
        let request = Request::command(subject, script).file("workspace/large", &large);
        request.set("limits.storage_mb", 64).set("limits.memory_mb", 256)
    };
    let requests = [
        request("many", "touch $(seq 1100)"),
        request("edit", "echo > 1; echo >> large"),
        request("delete", "rm large"),
    ];
    let lines = run_all(image, &requests);
    for ((line, request), files) in lines.iter().zip(&requests).zip([1102, 3, 1]) {
        let tree = git_apply(&request.baseline(), line.ends("candidate").artifact("candidate.patch"));
        assert_eq!((tree.len(), &line["outcome"]["tree_digest"]), (files, &json!(request::tree_digest(&tree))));
        assert_eq!(line.json("candidate-index.json"), json!([]));
    }
}

#[test]
fn what_cannot_be_returned_is_named_and_the_fix_is_kept() {
    let image = need!(docker::shell());
    let cases = [
        ("truncate -s 1T huge", "aggregate_artifact_limit", r#""huge" (1099511627776 bytes)"#),
        ("mkdir data; yes '' | head -c 5000000 > data/lines", "oversized_artifact", r#""data/" (1000"#),
        ("mkdir data; cd data; seq -f %0250.0f 17000 | while read f; do :>$f; done", "entry_limit", r#""data/""#),
        ("touch new; chmod 0 new", "workspace_capture_permission", r#""new" cannot be read"#),
    ];
    let request =
        |(index, case): (usize, &(&str, _, _))| Request::command(&index.to_string(), &format!("{FIX}; {}", case.0));
    let lines = run_all(image, &cases.iter().enumerate().map(request).collect::<Vec<_>>());
    for (line, (_, ending, words)) in lines.iter().zip(cases) {
        assert!(line.ends(ending).detail().contains(words), "{}", line.detail());
        assert_eq!(patched_paths(line.artifact("stopped/candidate.patch")), ["a.txt"]);
    }
}

#[test]
fn the_working_copys_own_directory_can_be_ruined() {
    let image = need!(docker::shell());
    let cases = [
        ("chmod 0 /submission", "workspace_capture_permission"),
        ("rm -r /submission/worktree", "candidate"),
        ("cd ..; rm -r worktree; ln -s /workspace worktree", "escaping_symlink"),
        ("cd ..; rm -r worktree; mkfifo worktree", "out_of_scope_edit"),
    ];
    let requests: Vec<_> =
        cases.iter().enumerate().map(|(index, case)| Request::command(&index.to_string(), case.0)).collect();
    let lines = run_all(image, &requests);
    assert_eq!(lines.iter().map(Line::ending).collect::<Vec<_>>(), cases.map(|case| case.1));
}

const NAMES: [&str; 18] = [
    "a", "b", "a b", " lead", "trail ", "q\"uote", "it's", "c:d", "é", "-x", "a.b", "a.log", "b.log", "#", "..x", "!a",
    "{a,b}", "[a]",
];
/// No package can have these, but a model can make them.
const RAW_NAMES: [&[u8]; 4] = [b"caf\xe9", b"new\nline", b"back\\slash", b"tab\t"];
const LINES: [&[u8]; 13] = [
    b"x\n",
    b"y\n",
    b"x\r\n",
    b"\r",
    b"\n",
    b"-- a/x\n",
    b"@@ -1 +1 @@\n",
    b"\\ No newline at end of file\n",
    b" \t\n",
    b"\xc3\xa9",
    b"#!",
    b"\xe9\n",
    b"\0",
];
const PATTERNS: [&str; 20] = [
    "*.log", "!a.log", "a", "/b", "b/", "a/*", "!a/b", "**/a.b", "a/**", "{a,b}", "\\#", "#", "\\!a", "trail\\ ",
    "a.b ", "[a-b]", "?", ".*", "!*", "*\r",
];

/// As bash reads it, whatever the bytes are.
fn quoted(bytes: &[u8]) -> String {
    format!("$'{}'", bytes.iter().map(|byte| format!("\\{byte:03o}")).collect::<String>())
}

fn printf(bytes: &[u8]) -> String {
    format!("printf '{}'", bytes.iter().map(|byte| format!("\\{byte:03o}")).collect::<String>())
}

/// Steps that do the same here and in a sandbox, and that never go through a symlink.
fn random_script(random: &mut fastrand::Rng, paths: &mut Vec<Vec<Vec<u8>>>, steps: usize, raw_names: bool) -> String {
    let mut script = String::from(
        "enter() { for d; do if [ -L \"./$d\" ] || [ ! -d \"./$d\" ]; then rm -f \"./$d\"; mkdir \"./$d\"; fi; cd \"./$d\"; done; }\n\
         plain() { [ -f \"$1\" ] && [ ! -L \"$1\" ]; }\n",
    );
    for _ in 0..steps {
        let kind = random.u8(..10);
        let edits_a_file = (2..=5).contains(&kind);
        let mut path = match random.choice(paths.iter()) {
            Some(known) if edits_a_file => known.clone(),
            Some(known) if random.bool() => known[..random.usize(1..=known.len())].to_vec(),
            _ => Vec::new(),
        };
        while path.is_empty() || (!edits_a_file && random.u8(..4) == 0) {
            let name = if raw_names && random.u8(..8) == 0 {
                random.choice(RAW_NAMES)
            } else {
                random.choice(NAMES).map(str::as_bytes)
            };
            path.push(name.unwrap().to_vec());
        }
        paths.push(path.clone());
        let file = quoted(&[b"./", &path.pop().unwrap()[..]].concat());
        let kinds = if random.u8(..4) == 0 { &LINES[..] } else { &LINES[..11] };
        let length = random.choice([0, 1, 3, 40]).unwrap();
        let content = printf(&(0..length).flat_map(|_| random.choice(kinds).unwrap().to_vec()).collect::<Vec<_>>());
        let step = match kind {
            0 => format!("rm -rf {file}"),
            1 => format!(
                "rm -rf {file}; ln -s {} {file}",
                quoted(random.choice(["a", "../b", "/etc", "a//b/"]).unwrap().as_bytes())
            ),
            2 => format!("if plain {file}; then chmod {}x {file}; fi", random.choice(['+', '+', '-']).unwrap()),
            3 | 4 => format!("if plain {file}; then {content} >> {file}; fi"),
            5 => format!(
                "if plain {file}; then (head -n 9 {file}; {content}; tail -n +12 {file}) > .t; cat .t > {file}; rm .t; fi"
            ),
            6 => {
                let patterns: Vec<_> = (0..3).map(|_| random.choice(PATTERNS).unwrap()).collect();
                format!("{} > .gitignore", printf(patterns.join("\n").as_bytes()))
            }
            _ => format!("rm -rf {file}; {content} > {file}"),
        };
        let directories: Vec<_> = path.iter().map(|name| quoted(name)).collect();
        script += &format!("(enter {}; {step})\n", directories.join(" "));
    }
    script
}

#[test]
fn the_patch_agrees_with_git_add_and_git_apply() {
    let image = need!(docker::shell());
    let mut roots = Vec::new();
    let mut requests = Vec::new();
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut paths = Vec::new();
        let before = random_script(&mut random, &mut paths, 30, false);
        let edits = random_script(&mut random, &mut paths, 40, true);
        let root = tempfile::tempdir().unwrap();
        bash(
            root.path(),
            &format!(
                "git init -q edited; cd edited; {before} git add -Af; git commit -qm a; git clone -q . ../applied"
            ),
        );
        requests.push(with_sealed(
            Request::command(&format!("seed{seed}"), &format!("set -e; {edits}")),
            &root.path().join("edited"),
        ));
        bash(&root.path().join("edited"), &format!("{edits} git add -A"));
        roots.push(root);
    }
    let lines = run_all(image, &requests);
    for (line, root) in lines.iter().zip(&roots) {
        std::fs::write(root.path().join("patch"), line.ends("candidate").artifact("candidate.patch")).unwrap();
        let applied = bash(&root.path().join("applied"), "git apply ../patch; git add -Af; git ls-files --stage");
        assert_eq!(applied, bash(&root.path().join("edited"), "git ls-files --stage"), "{}", line["cell_id"]);
    }
    let patches: String = lines.iter().map(|line| line.artifact("candidate.patch")).collect();
    for kind in ["GIT binary patch", "new mode 100755", "new file mode 120000", "deleted file mode 120000", "\\351"] {
        assert!(patches.contains(kind), "no case has {kind}");
    }
    assert!(lines.iter().any(|line| !left_out(line).is_empty()));
}

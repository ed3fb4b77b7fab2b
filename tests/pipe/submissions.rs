//! What the final tree may hold.

use crate::hostile::{ALIVE, case, check};

#[test]
fn working_copies() {
    let deep = "d=$(printf %0250d 0); for i in $(seq 20); do mkdir $d; cd $d; done; echo > f";
    let cases = [
        case("symlink", [("ln -s /etc/passwd link", "")], "escaping_symlink"),
        case("inner-symlink", [("ln -s a.txt link", "")], "escaping_symlink"),
        case("hard-link", [("ln a.txt /submission/other", "")], "hard_link_submission"),
        case("fifo", [("rm a.txt; mkfifo a.txt", "")], "out_of_scope_edit"),
        case("nested-git", [("mkdir -p sub/.git", "")], "out_of_scope_edit"),
        case("unreadable", [("chmod 0 a.txt", "")], "workspace_capture_permission"),
        case("unlistable", [("mkdir d; echo > d/f; chmod 400 d", "")], "workspace_capture_permission"),
        case("locked-root", [("chmod 0 /submission", ""), ("pwd", "cannot enter")], "workspace_capture_permission"),
        case("removed-root", [("rm -r /submission/worktree", ""), ("echo alive", "alive")], "candidate"),
        case(
            "root-is-a-symlink",
            [("cd ..; rm -r worktree; ln -s /workspace worktree", ""), ALIVE],
            "escaping_symlink",
        ),
        case("root-is-a-file", [("cd ..; rm -r worktree; mkfifo worktree", "")], "out_of_scope_edit"),
        case("backslash", [(r"echo > 'a\b'", "")], "traversal"),
        case("newline", [("echo > $'a\\nb'", "")], "traversal"),
        case("git-alias", [("echo > .GIT", "")], "traversal"),
        case("too-deep", [(deep, "")], "traversal"),
        case("latin-1", [("echo > $'caf\\351'", "")], "non_utf8_path"),
        case("binary", [(r"printf 'a\0' > a.txt", "")], "binary_payload"),
        case("sparse", [("truncate -s 1T huge", "")], "oversized_artifact"),
        case("oversized-patch", [("yes '' | head -c 5000000 > lines", "")], "oversized_artifact"),
        case("many-sparse", [("truncate -s 7M 1 2 3 4 5", "")], "binary_payload"),
        case("many-files", [("touch $(seq 1100)", "")], "aggregate_artifact_limit"),
        case("too-many-entries", [("echo two > a.txt; mkdir $(seq 4097)", "")], "entry_limit"),
    ];
    check(&cases, 60);
}

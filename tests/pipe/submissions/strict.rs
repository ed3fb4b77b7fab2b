//! A bound trial keeps Assay's rules.

use crate::support::*;

#[test]
fn each_offence_has_its_cause() {
    let image = need!(docker::shell());
    let cases = [
        ("ln -s /etc/passwd link", "escaping_symlink"),
        ("ln -s a.txt link", "escaping_symlink"),
        ("ln a.txt /submission/other", "hard_link_submission"),
        ("rm a.txt; mkfifo a.txt", "out_of_scope_edit"),
        ("mkdir -p sub/.git", "out_of_scope_edit"),
        ("chmod 0 a.txt", "workspace_capture_permission"),
        ("mkdir d; echo > d/f; chmod 400 d", "workspace_capture_permission"),
        (r"echo > 'a\b'", "traversal"),
        ("echo > $'a\\nb'", "traversal"),
        ("echo > .GIT", "traversal"),
        ("d=$(printf %0250d 0); for i in $(seq 20); do mkdir $d; cd $d; done; echo > f", "traversal"),
        ("echo > $'caf\\351'", "non_utf8_path"),
        (r"printf 'a\0' > a.txt", "binary_payload"),
        ("truncate -s 1T huge", "oversized_artifact"),
        ("yes '' | head -c 5000000 > lines", "oversized_artifact"),
        ("truncate -s 7M 1 2 3 4 5", "binary_payload"),
        ("touch $(seq 1100)", "aggregate_artifact_limit"),
        ("echo two > a.txt; mkdir $(seq 4097)", "entry_limit"),
        ("touch a.txt; chmod +x a.txt", "candidate"),
    ];
    let id = crate::evidence::image_id(&["--image", image]);
    let request =
        |(index, (script, _)): (usize, &(&str, &str))| Request::command(&index.to_string(), script).bound(&id);
    let requests: Vec<_> = cases.iter().enumerate().map(request).collect();
    let finished = Bridge::offline().image(image).args(["--keep-order", "--jobs", "3"]).run(&requests);
    assert_eq!(finished.endings(), cases.map(|case| case.1));
    assert_eq!(finished.lines.last().unwrap().artifact("candidate.patch"), "");
}

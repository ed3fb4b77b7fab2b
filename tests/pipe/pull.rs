//! `--pull`, against a real registry on loopback.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use crate::registry::{Mode, Registry, SECRET, held_from};
use crate::support::mock::answer;
use crate::support::*;

fn on(registry: &Registry, subject: &str, repository: &str) -> Request {
    Request::new(subject).set("environment.image", registry.name(repository))
}

fn image_id(line: &Line) -> Value {
    line.json("configuration.json")["identity"]["bridge_image_digest"].clone()
}

/// The subject `stall` never gets its answer.
fn mock() -> Mock {
    Mock::new(|call| if call.subject == "stall" { Reply::Stall } else { answer("done") })
}

#[test]
fn a_study_over_40_images_holds_a_few_pulls_each_once_and_resumes_without_a_pull() {
    let registry = need!(Registry::start());
    let ids: Vec<_> = (0..40).map(|task| registry.publish(&format!("t{task}"), "1")).collect();
    let most_held = Arc::new(AtomicUsize::new(0));
    let (host, seen) = (registry.host.clone(), most_held.clone());
    let mock = Mock::new(move |_| {
        seen.fetch_max(held_from(&host).len(), Ordering::Relaxed);
        answer("done")
    });
    // One arm after the other, so that each image's last trial is far from its first.
    let requests: Vec<_> = (0..80).map(|n| on(&registry, &format!("s{n}"), &format!("t{}", n % 40))).collect();
    let output = tempfile::tempdir().unwrap();
    let study = || registry.bridge(&mock).args(["--jobs", "2", "--keep-order"]).path("--output-dir", &output);

    let first = study().run(&requests);
    assert_eq!(first.endings(), ["candidate"; 80], "{}", first.stderr);
    assert!((1..=4).contains(&most_held.load(Ordering::Relaxed)), "{most_held:?}");
    for (line, id) in first.lines.iter().zip(ids.iter().cycle()) {
        assert_eq!(image_id(line), *id);
        assert_eq!(registry.requests(&format!("/blobs/{id}")), 1);
    }
    registry.assert_nothing_is_left();

    let requests_before = registry.requests("");
    assert_eq!(study().run(&requests).stdout, first.stdout);
    assert_eq!((registry.requests(""), mock.count()), (requests_before, 80));
}

#[test]
fn without_the_flag_nothing_is_pulled_and_a_failed_pull_costs_only_its_cells() {
    let (registry, mock) = (need!(Registry::start()), mock());
    registry.publish("good", "1");
    let refused = Bridge::new(&mock).env("DOCKER_CONFIG", registry.directory.path()).one(&on(&registry, "a", "good"));
    assert!(refused.ends("container_start").detail().contains("--pull"));
    assert_eq!(registry.requests(""), 0);

    let mut bridge = registry.bridge(&mock).args(["--keep-order"]).spawn();
    for (subject, repository) in [("a", "absent"), ("b", "good"), ("c", "absent")] {
        bridge.send(&on(&registry, subject, repository));
    }
    let lines = [bridge.next(), bridge.next(), bridge.next()];
    assert_eq!(lines.each_ref().map(Line::ending), ["container_start", "candidate", "container_start"]);
    assert!(lines[0].detail().contains("cannot pull"), "{}", lines[0].detail());
    assert_eq!((&lines[0]["usage"], mock.count()), (&Value::Null, 1));
    soon("the image goes while the bridge stays", || registry.held().is_empty());

    registry.publish("absent", "1");
    bridge.send(&on(&registry, "a", "absent"));
    assert_eq!(bridge.finish().endings(), ["candidate"]);
    registry.assert_nothing_is_left();
}

#[test]
fn a_credential_helper_is_asked_and_its_secret_stays_secret() {
    let (registry, mock) = (need!(Registry::start()), mock());
    registry.publish("a", "1");
    let home = tempfile::tempdir().unwrap();
    let login = json!({"Username": "tester", "Secret": SECRET});
    let script = format!("#!/bin/sh\n[ \"$(cat)\" = {} ] && echo '{login}'\nexit $STATUS\n", registry.host);
    write_files(
        home.path(),
        [("config.json", r#"{"credsStore": "scripted"}"#), ("docker-credential-scripted", &script)],
    );
    std::fs::set_permissions(home.path().join("docker-credential-scripted"), PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", home.path().display(), std::env::var("PATH").unwrap());

    for (status, ending) in [("0", "candidate"), ("1", "container_start")] {
        let bridge = registry.bridge(&mock).env("DOCKER_CONFIG", home.path()).env("PATH", &path).env("STATUS", status);
        let finished = bridge.args(["-v"]).run([&on(&registry, "a", "a")]);
        let detail = finished.lines[0].ends(ending).detail();
        assert_eq!(detail.contains("docker-credential-scripted gave none"), status == "1", "{detail}");
        assert!(!finished.stdout.contains(SECRET) && !finished.stderr.contains(SECRET));
    }
    registry.assert_nothing_is_left();
}

#[test]
fn a_rate_limit_is_waited_out_and_shown_on_a_terminal() {
    let (registry, mock) = (need!(Registry::start()), mock());
    registry.publish("a", "1");
    registry.set(Mode::Limited);
    let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&terminal).unwrap();
    let screen = std::fs::File::options().write(true).open(ptsname(&terminal, []).unwrap().to_str().unwrap());
    let mut bridge = registry.bridge(&mock).env("TERM", "xterm").stderr(screen.unwrap()).spawn();
    bridge.send(&on(&registry, "a", "a"));

    let (mut terminal, mut shown) = (std::fs::File::from(terminal), String::new());
    // More refusals than any other failure gets tries.
    bridge.in_time("showing the rate limit", |_| {
        while !shown.contains("pulling 1 (rate limited)") || shown.matches("pulling 127.0.0.1").count() < 4 {
            let mut bytes = [0; 4096];
            let count = terminal.read(&mut bytes).unwrap();
            shown += &String::from_utf8_lossy(&bytes[..count]);
        }
    });
    std::thread::spawn(move || std::io::copy(&mut terminal, &mut std::io::sink()));
    registry.set(Mode::Working);
    assert_eq!(bridge.finish().endings(), ["candidate"]);
    assert_eq!(shown.matches("waiting for the registry's rate limit").count(), 1, "{shown}");
    registry.assert_nothing_is_left();
}

#[test]
fn the_users_images_stay() {
    let (registry, mock) = (need!(Registry::start()), mock());
    let [own, untagged, tagged, _] = ["own", "untagged", "tagged", "renamed"].map(|name| registry.publish(name, "1"));
    registry.pull_as_the_user(&registry.name("own"));
    registry.pull_as_the_user(&registry.name("untagged"));
    let by_digest = docker::docker(&["inspect", "--format", "{{index .RepoDigests 0}}", &untagged]);
    docker::docker(&["rmi", &registry.name("untagged")]);
    registry.pull_as_the_user(&by_digest);

    let mut bridge = registry.bridge(&mock).spawn();
    for repository in ["own", "untagged"] {
        bridge.send(&on(&registry, repository, repository));
        bridge.next().ends("candidate");
    }
    for repository in ["tagged", "renamed"] {
        bridge.send(&on(&registry, "stall", repository).set("cell_id", format!("{repository}:a:w0")));
    }
    soon("both are running", || mock.count() == 4);
    docker::docker(&["tag", &tagged, &registry.name("kept")]);
    docker::docker(&["tag", &own, &registry.name("renamed")]);
    bridge.signal(Signal::TERM);
    bridge.finish_unchecked();

    soon("the claims are gone", || registry.claims().is_empty());
    let id_of = |name: &str| docker::try_docker(&["image", "inspect", "--format", "{{.Id}}", name], &[]);
    assert_eq!(id_of(&registry.name("tagged")), None);
    let names = [registry.name("own"), registry.name("renamed"), by_digest, registry.name("kept")];
    assert_eq!(names.map(|name| id_of(&name)), [own.clone(), own, untagged, tagged].map(Some));
}

#[test]
fn an_image_stays_until_the_last_bridge_that_uses_it_ends() {
    let (registry, mock) = (need!(Registry::start()), mock());
    let id = registry.publish("a", "1");
    for other in [registry.bridge(&mock), Bridge::new(&mock)] {
        let calls = mock.count();
        let mut puller = registry.bridge(&mock).spawn();
        puller.send(&on(&registry, "stall", "a"));
        soon("the first bridge's call", || mock.count() > calls);
        let mut other = other.spawn();
        other.send(&on(&registry, "b", "a"));
        other.next().ends("candidate");
        puller.cancel("stall");
        puller.finish();
        other.send(&on(&registry, "c", "a"));
        assert_eq!(image_id(other.next().ends("candidate")), id);
        other.finish();
        registry.assert_nothing_is_left();
    }
}

#[test]
fn a_signal_or_a_crash_leaves_no_image_behind() {
    let (registry, mock) = (need!(Registry::start()), mock());
    for (signal, janitor_dies) in [(Signal::TERM, false), (Signal::KILL, false), (Signal::KILL, true)] {
        let version = format!("{signal:?} {janitor_dies}");
        let [_, unfinished] = ["running", "unfinished"].map(|name| registry.publish(name, &version));
        registry.set(Mode::Working);
        let calls = mock.count();
        let mut bridge = registry.bridge(&mock).spawn();
        bridge.send(&on(&registry, "stall", "running"));
        soon("the call", || mock.count() > calls);
        registry.set(Mode::Stalled);
        bridge.send(&on(&registry, "b", "unfinished"));
        soon("the second pull", || registry.requests(&unfinished) > 0);
        assert_eq!(registry.held().len(), 1);

        if janitor_dies {
            let child = Command::new("pgrep").args(["-P", &bridge.pid().to_string()]).output().unwrap().stdout;
            let janitor = rustix::process::Pid::from_raw(str::from_utf8(&child).unwrap().trim().parse().unwrap());
            rustix::process::kill_process(janitor.unwrap(), Signal::KILL).unwrap();
        }
        bridge.signal(signal);
        bridge.wait();
        if janitor_dies {
            registry.bridge(&mock).one(&Request::new("next")).ends("candidate");
        }
        soon(&version, || registry.held().is_empty() && registry.claims().is_empty());
    }
}

#[test]
fn a_moved_tag_never_mixes_two_images() {
    let (registry, mock) = (need!(Registry::start()), mock());
    let output = tempfile::tempdir().unwrap();
    let study = || registry.bridge(&mock).path("--output-dir", &output);
    let first = registry.publish("a", "1");
    let mut bridge = study().spawn();
    bridge.send(&on(&registry, "a", "a"));
    bridge.next().ends("candidate");
    soon("the image is removed", || registry.held().is_empty());
    registry.publish("a", "2");
    bridge.send(&on(&registry, "b", "a"));
    let finished = bridge.finish();
    assert_eq!(image_id(finished.lines[0].ends("candidate")), first);
    assert!(finished.stderr.contains("has moved"), "{}", finished.stderr);

    // With its record torn, the directory needs a pull to know its cell, which still does not run again.
    let pins = std::fs::read(output.path().join("images.jsonl")).unwrap();
    std::fs::write(output.path().join("images.jsonl"), &pins[..9]).unwrap();
    registry.publish("a", "1");
    study().one(&on(&registry, "a", "a")).ends("candidate");
    assert_eq!(std::fs::read(output.path().join("images.jsonl")).unwrap(), [&pins[..9], b"\n", &pins].concat());

    registry.forget_earlier_versions("a");
    registry.publish("a", "2");
    assert!(study().one(&on(&registry, "c", "a")).ends("container_start").detail().contains("has moved"));
    assert_eq!(mock.count(), 2);
    registry.assert_nothing_is_left();
}

#[test]
fn a_separate_verifiers_image_is_pulled_before_any_call_and_configuration_agrees() {
    let (registry, mock) = (need!(Registry::start()), Mock::always(submit()));
    let container = docker::docker(&["create", need!(docker::task()), "sh"]);
    let layer = Command::new("docker").args(["export", &container]).output().unwrap().stdout;
    docker::docker(&["rm", &container]);
    registry.publish_layer("task", "1", &layer);
    registry.publish_layer("verifier", "1", &layer);
    let test = "#!/bin/bash\n[ $IMAGE = verifier-1 ] && echo 1 > /logs/verifier/reward.txt";
    let graded = |subject, image| {
        let verifier = json!({"files": {"test.sh": test}, "separate": {"image": registry.name(image)}});
        Request::repository(subject).in_place(&registry.name("task")).set("verify", true).set("verifier", verifier)
    };
    let requests = [graded("good", "verifier"), graded("bad", "absent")];
    let output = tempfile::tempdir().unwrap();
    let results = registry.bridge(&mock).path("--output-dir", &output).run(&requests).by_subject();
    assert_eq!(results["good"].ends("candidate").json("reward.json")["reward"], 1.0);
    results["bad"].ends("container_start");
    registry.assert_nothing_is_left();

    let requests_before = registry.requests("");
    assert_eq!(registry.bridge(&mock).path("--output-dir", &output).one(&requests[0]).0, results["good"].0);
    assert_eq!((registry.requests(""), mock.count()), (requests_before, 1));

    let configuration = registry.bridge(&mock).args(["configuration"]).one(&requests[0]);
    assert_eq!(configuration.0, results["good"].json("configuration.json"));
    registry.assert_nothing_is_left();
}

#[test]
fn identity_and_exec_pull_too_and_a_bound_request_is_held_to_its_image() {
    let (registry, mock) = (need!(Registry::start()), mock());
    let id = registry.publish("a", "1");
    let bridge = || registry.bridge(&mock).image(&registry.name("a"));
    assert_eq!(bridge().args(["identity"]).feed("").lines[0]["bridge_image_digest"], id);
    assert_eq!(registry.bridge(&mock).image(&registry.name("absent")).args(["identity"]).feed("").code, Some(1));
    registry.assert_nothing_is_left();

    let requests = [Request::new("same").bound(&id), Request::new("other").bound(&request::reference(""))];
    let results = bridge().run(&requests).by_subject();
    results["same"].ends("candidate");
    assert!(results["other"].ends("container_start").detail().contains("image_digest"));
    assert_eq!(mock.count(), 1);

    let exec = bridge();
    let (file, routes) = (registry.directory.path().join("request"), exec.routes_file().to_owned());
    std::fs::write(&file, exec.line(&Request::new("session"))).unwrap();
    let session = exec.path("--routes", routes).path("exec", file).args(["--", "true"]).feed("");
    assert_eq!(image_id(&session.lines[0]), id);
    registry.assert_nothing_is_left();
}

#[test]
fn a_run_that_can_send_no_call_stops_pulling() {
    let registry = need!(Registry::start());
    let ids: Vec<_> = (0..12).map(|task| registry.publish(&format!("t{task}"), "1")).collect();
    let requests: Vec<_> = (0..12).map(|n| on(&registry, &format!("s{n}"), &format!("t{n}"))).collect();
    let no_key = Mock::always(Reply::error("401 Unauthorized", "Scripted: no such key."));
    for (options, ending) in [(&["--max-cost", "0.001"][..], "run_budget"), (&[], "route_closed")] {
        let finished = registry.bridge(&no_key).args(["--jobs", "1", "--keep-order"]).args(options).run(&requests);
        assert!(finished.lines[11].ends(ending).detail().contains("was not pulled"));
        let pulled = ids.iter().filter(|id| registry.requests(&format!("/blobs/{id}")) > 0).count();
        assert!(pulled <= 6, "{ending}: {pulled}");
        registry.assert_nothing_is_left();
    }

    // A line that the cap cannot pay for halts the run only in its turn.
    let dear = on(&registry, "dear", "t0").set("agent", json!({"max_output_tokens": 100_000, "max_cost_usd": 100}));
    let healthy = mock();
    let halting = registry.bridge(&healthy).args(["--jobs", "1", "--keep-order", "--halt", "--max-cost", "0.05"]);
    let mut lines: Vec<_> = (0..6).map(|n| on(&registry, &format!("s{n}"), "t0")).collect();
    lines.push(dear);
    let finished = halting.run(&lines);
    assert_eq!((finished.lines[0].ending(), finished.lines[6].ending()), ("candidate", "budget_exhausted"));
}

//! The engine's side: what is asked of it, what is left in it, and what happens when it fails.

mod everywhere;

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::docker::docker;
use crate::support::mock::answer;
use crate::support::proxy::{Mode, Proxy};
use crate::support::*;

#[test]
fn without_an_engine_every_request_still_gets_its_line() {
    let finished = Bridge::offline().env("DOCKER_HOST", "unix:///no/docker.sock").run(&["a", "b"].map(Request::new));
    assert_eq!((finished.endings(), finished.code), (vec!["container_start"; 2], Some(1)));
    assert!(
        finished.lines[0].detail().contains("start Docker")
            && finished.lines[0]["effective"]["teardown_completed"] == true
    );
}

#[test]
fn the_container_has_no_key_no_host_directory_and_no_network() {
    let image = need!(docker::shell());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let probe = format!("echo > /dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    assert!(std::process::Command::new("bash").args(["-c", &probe]).status().unwrap().success());
    let mock =
        Mock::scripted([("a", vec![run(&probe), run("env; cat /proc/*/cmdline /proc/net/route"), Reply::Stall])]);
    let mut bridge = Bridge::new(&mock).image(image).spawn();
    bridge.send(&Request::repository("a"));
    soon("the third call", || mock.count() == 3);
    let inspected = docker(&["inspect", "--format", "{{json .}}", &bridge.containers()[0]]);
    let container: Value = serde_json::from_str(&inspected).unwrap();
    assert!(!inspected.contains(KEY) && container["Name"].as_str().unwrap().starts_with("/assay-pier-"));
    assert_eq!(container["HostConfig"]["NetworkMode"], "none");
    for mount in container["Mounts"].as_array().unwrap() {
        assert!(mount["Type"] == "volume" || mount["Source"].as_str().unwrap().ends_with("/_data/hosts"), "{mount}");
    }
    bridge.cancel("a");
    assert!(bridge.finish().lines[0].tool_replies()[0].contains("Connection refused"));
}

#[test]
fn a_limit_that_the_engine_drops_stops_the_trial_before_any_call() {
    for (old, new, words) in [
        ("\"PidsLimit\"", "\"PidsLimix\"", "limits.pids"),
        ("\"ReadonlyRootfs\"", "\"ReadonlyRootfx\"", "read-only root"),
    ] {
        let (proxy, mock) = (need!(Proxy::start(Some((old, new)))), Mock::always(answer("x")));
        let line = Bridge::new(&mock).env("DOCKER_HOST", &proxy.host).one(&Request::new("a"));
        assert!(line.ends("sandbox_failure").detail().contains(words) && mock.count() == 0);
        assert!(line["effective"]["pids_limit"] != 64 || line["effective"]["root_read_only"] == false);
        let qualified = Bridge::offline().env("DOCKER_HOST", &proxy.host).args(["qualify"]).feed("");
        assert!(qualified.code == Some(1) && qualified.stdout.is_empty() && qualified.stderr.contains(words));
    }
}

#[test]
fn a_failing_engine_gives_infrastructure_failures_and_later_trials_work() {
    let image = need!(docker::shell());
    for mode in [Mode::Dropping, Mode::Silent] {
        let proxy = need!(Proxy::start(None));
        let mock = Mock::scripted([("during", vec![run("sleep 99")]), ("after", vec![]), ("while", vec![])]);
        let mut bridge = Bridge::new(&mock).image(image).env("DOCKER_HOST", &proxy.host).args(["--keep-order"]).spawn();
        // The deadline passes while the engine is silent, and that must not be scored.
        bridge.send(&Request::repository("during").set("limits.timeout_s", 4));
        soon("a call", || mock.count() == 1);
        proxy.set(mode);
        bridge.send(&Request::repository("while"));
        for ending in ["sandbox_failure", "container_start"] {
            assert_eq!(bridge.next().ends(ending)["effective"]["teardown_completed"], false, "{mode:?}");
        }
        proxy.set(Mode::Working);
        bridge.send(&Request::repository("after"));
        bridge.next().ends("candidate");
        soon("the leftovers are removed", || bridge.containers().is_empty());
        bridge.finish();
    }
}

#[test]
fn a_removal_that_is_not_confirmed_is_reported_as_it_stands() {
    let proxy = need!(Proxy::start(Some((r#""AutoRemove":true"#, r#""AutoRemove":false"#))));
    let mut bridge = Bridge::new(&Mock::always(answer("x"))).env("DOCKER_HOST", &proxy.host).spawn();
    let mut teardown_while = |mode| {
        proxy.set(mode);
        bridge.send(&Request::new(&format!("{mode:?}")));
        let effective = bridge.next()["effective"].clone();
        let listed = docker(&["ps", "--all", "--filter=name=assay-pier", "--format", "{{.ID}}"]);
        let sandboxes = bridge.containers().into_iter().filter(|id| listed.contains(id)).count();
        json!([effective["teardown_completed"], effective["containers_remaining"], sandboxes])
    };
    assert_eq!(teardown_while(Mode::Working), json!([true, 0, 0]));
    assert_eq!(teardown_while(Mode::DroppingRemovals), json!([false, 1, 1]));
    proxy.set(Mode::Working);
    soon("the removal is tried again", || bridge.containers().is_empty());
    bridge.finish();
}

#[test]
fn qualify_fails_where_a_trial_would_and_names_the_remedy() {
    let no_kill = r#""HostConfig":{"SecurityOpt":["seccomp={\"defaultAction\":\"SCMP_ACT_ALLOW\",\"syscalls\":[{\"names\":[\"kill\"],\"action\":\"SCMP_ACT_ERRNO\"}]}"],"#;
    for (old, new, words) in [
        (r#""HostConfig":{"#, no_kill, ["the kill probe", "AppArmor"]),
        (r#""CapAdd""#, r#""Ignored""#, ["as root", "capabilities"]),
        (r#""NanoCpus""#, r#""Ignored""#, ["limits.cpu", "Delegate=cpu"]),
    ] {
        let proxy = need!(Proxy::start(Some((old, new))));
        let qualified = Bridge::offline().env("DOCKER_HOST", &proxy.host).args(["qualify"]).feed("");
        assert_eq!((qualified.code, &*qualified.stdout), (Some(1), ""), "{old}");
        assert!(words.iter().all(|word| qualified.stderr.contains(word)), "{}", qualified.stderr);
    }
}

#[test]
fn an_engine_that_goes_by_docker_desktops_name_needs_no_bind() {
    let image = need!(docker::shell());
    let proxy = need!(Proxy::like_docker_desktop());
    let mock = Mock::scripted([("a", vec![run("grep 127.0.0.1 /etc/hosts")])]);
    let line = Bridge::new(&mock).image(image).env("DOCKER_HOST", &proxy.host).one(&Request::repository("a"));
    let hosts = &line.ends("candidate").tool_replies()[0];
    assert!(hosts.contains("localhost") && hosts.contains("sandbox"), "{hosts}");
}

#[test]
fn a_docker_context_is_followed() {
    let (proxy, config) = (need!(Proxy::start(None)), tempfile::tempdir().unwrap());
    let directory = config.path().to_str().unwrap();
    docker(&["--config", directory, "context", "create", "test", "--docker", &format!("host={}", proxy.host)]);
    write_files(config.path(), [("config.json", r#"{"currentContext": "test"}"#)]);
    for (mode, ending) in [(Mode::Working, "candidate"), (Mode::Dropping, "container_start")] {
        proxy.set(mode);
        let mut bridge = Bridge::new(&Mock::always(answer("x"))).env("DOCKER_CONFIG", directory);
        bridge.command.env_remove("DOCKER_HOST").env_remove("DOCKER_CONTEXT");
        bridge.one(&Request::new("a")).ends(ending);
    }
}

#[test]
fn no_container_outlives_a_killed_bridge_by_2_s() {
    need!(docker::engine());
    // Once with every container running, and once in the middle of making them.
    for calls in [3, 0] {
        let mock = Mock::always(Reply::Stall);
        let mut bridge = Bridge::new(&mock).spawn();
        ["a", "b", "c"].iter().for_each(|subject| bridge.send(&Request::new(subject)));
        soon("containers", || mock.count() >= calls && !bridge.containers().is_empty());
        bridge.signal(Signal::KILL);
        eventually("no container", Duration::from_secs(2), || bridge.containers().is_empty());
        soon("no volume", || docker::leftovers(bridge.pid()).is_empty());
    }
}

#[test]
fn the_next_bridge_sweeps_up_after_a_dead_one_and_leaves_a_live_one_alone() {
    need!(docker::engine());
    let mock = Mock::new(|call| if call.subject == "stalled" { Reply::Stall } else { answer("x") });
    let [mut dead, mut alive] = [0, 1].map(|_| Bridge::new(&mock).spawn());
    [&mut dead, &mut alive].into_iter().for_each(|bridge| bridge.send(&Request::new("stalled")));
    soon("two calls", || mock.count() == 2);
    let janitor = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", dead.pid())).unwrap();
    kill_process(Pid::from_raw(janitor.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    let before = docker::leftovers(alive.pid());
    dead.signal(Signal::KILL);
    soon("the guest exits at the end of its input", || dead.containers().is_empty());

    Bridge::new(&mock).one(&Request::new("next")).ends("candidate");
    assert_eq!((docker::leftovers(dead.pid()), docker::leftovers(alive.pid())), (vec![], before));
    alive.cancel("stalled");
    assert_eq!(alive.finish().endings(), ["cancelled"]);
}

#[test]
fn a_pruned_guest_volume_is_made_again_and_a_moved_tag_changes_nothing() {
    let image = need!(docker::shell());
    let tag = format!("pier-test-moving:{}", std::process::id());
    docker(&["tag", image, &tag]);
    let mut bridge = Bridge::new(&Mock::always(submit())).image(&tag).spawn();
    bridge.send(&Request::repository("a"));
    let first = bridge.next();
    docker(&["rmi", &tag]);
    soon("the loader is gone", || bridge.containers().is_empty());
    docker(&["volume", "rm", &docker::owned_by(bridge.pid(), "volume")[0]]);
    bridge.send(&Request::repository("b"));
    let identity = |line: &Line| line.ends("candidate").json("configuration.json")["identity"].clone();
    assert_eq!(identity(&bridge.finish().lines[0]), identity(&first));
    assert_eq!(identity(&first)["bridge_image_digest"], docker(&["inspect", "--format", "{{.Id}}", image]));
}

#[test]
fn a_queued_trials_pruned_package_is_noticed_and_a_cancelled_ones_is_removed() {
    need!(docker::engine());
    let mock = Mock::always(Reply::Stall);
    let mut bridge = Bridge::new(&mock).args(["--jobs", "1"]).spawn();
    (0..6).for_each(|index| bridge.send(&Request::new(&format!("t{index}"))));
    let pid = bridge.pid();
    let packages = || docker::owned_by(pid, "volume").into_iter().filter(|name| name.contains("package"));
    soon("four sandboxes, and two packages ahead", || {
        mock.count() == 1 && bridge.containers().len() == 4 && packages().count() == 6
    });
    bridge.cancel("t5");
    assert_eq!((&bridge.next()["effective"]["teardown_completed"], packages().count()), (&json!(true), 5));
    assert_eq!(packages().filter_map(|name| docker::try_docker(&["volume", "rm", &name], &[])).count(), 1);
    bridge.cancel("t3");
    bridge.next().ends("cancelled");
    assert!(bridge.next().ends("container_start").detail().contains("pruned"));
    bridge.signal(Signal::TERM);
    assert_eq!((bridge.finish().endings(), mock.count()), (vec!["cancelled"; 3], 1));
}

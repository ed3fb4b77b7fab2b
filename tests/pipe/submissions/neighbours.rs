//! One trial's tree delays no other trial, and no cancel.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::support::*;

#[test]
fn a_huge_deep_tree_delays_no_neighbour() {
    let image = need!(docker::prebuilt("debian"));
    let script = "import os\n\
        for _ in range(2000): os.mkdir('d'); os.chdir('d')\n\
        for name in range(25000): open(f'{name}.log', 'w').close()";
    let (is_over, turns) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
    let mock = Mock::new({
        let (is_over, turns) = (is_over.clone(), turns.clone());
        move |_| {
            turns.lock().unwrap().push(Instant::now());
            if is_over.load(Ordering::Relaxed) { submit() } else { run("sleep 0.3") }
        }
    });
    let deep = Request::new("deep").set("agent", json!({"kind": "command", "argv": ["python3", "-c", script]}));
    let deep = deep.file("workspace/.gitignore", "*.log\n**/build/**\n").set("limits.memory_mb", 512);
    let mut bridge = Bridge::new(&mock).image(&image).args(["--jobs", "2"]).spawn();
    bridge.send(&Request::repository("neighbour").set("agent.max_turns", 1000).set("limits.timeout_s", 600));
    soon("the neighbour's first call", || mock.count() > 0);
    bridge.send(&deep);
    let line = bridge.next();
    is_over.store(true, Ordering::Relaxed);
    assert_eq!((line.subject(), line.ends("candidate").artifact("candidate.patch")), ("deep", ""));
    assert_eq!(super::left_out(&line).last().unwrap(), "[and 24000 more]");
    bridge.finish().lines[0].ends("candidate");
    let longest = turns.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    assert!(longest < Duration::from_secs(10), "{longest:?}");
}

#[test]
fn a_cancel_does_not_wait_for_a_long_diff() {
    let image = need!(docker::shell());
    let mut random = fastrand::Rng::with_seed(0);
    let mut noise = || (0..2_500_000).map(|_| format!("{}\n", random.u8(..100))).collect::<String>();
    let request = Request::repository("a").file("workspace/one", noise()).file("workspace/other", noise());
    let request = request.set("limits.storage_mb", 128).set("limits.memory_mb", 256).set("agent.max_turns", 1);
    let mock = Mock::always(run("mv one moved; mv other one; mv moved other"));
    let mut bridge = Bridge::new(&mock).image(image).spawn();
    bridge.send(&request);
    soon("the only call", || mock.count() == 1);
    std::thread::sleep(Duration::from_secs(1));
    bridge.cancel("a");
    // A diff that ran to its end would have left its mark here.
    let line = bridge.next();
    assert!(line["artifacts"].get("stopped/candidate.patch").is_none(), "{}", line["outcome"]);
    bridge.finish_unchecked();
}

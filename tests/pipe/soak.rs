//! A seeded run with every kind of fault at once. `SOAK_TRIALS=1000 cargo test soak` is the long one.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rust_decimal::Decimal;
use rustix::process::Signal;

use crate::support::*;

#[test]
fn every_cell_ends_once_and_the_bill_is_covered() {
    let image = need!(docker::shell());
    let trials: usize = std::env::var("SOAK_TRIALS").map_or(40, |count| count.parse().unwrap());
    let billed_calls = Arc::new(Mutex::new(0_usize));
    let bill = billed_calls.clone();
    let mock = Mock::new(move |call| {
        let mut random = fastrand::Rng::with_seed(call.subject[1..].parse::<u64>().unwrap() * 1000 + call.turn as u64);
        let fault = random.u8(..40);
        *bill.lock().unwrap() += usize::from(fault != 0);
        let next = if call.body["messages"][2].is_null() { run("echo two >> a.txt") } else { submit() };
        match fault {
            0 => Reply::error("429 Too Many Requests", "slow down"),
            1 => Reply::error("502 Bad Gateway", "upstream"),
            2 => Reply::Stall,
            3 => Reply::Cut,
            4 => next.with("error", json!({"code": 502})),
            5 => completion([]),
            _ => next.after_ms(random.u64(..300)),
        }
    });
    let request = |index| {
        Request::repository(&format!("t{index}")).set("agent.request_timeout_s", 3).set("agent.max_output_tokens", 100)
    };
    let out = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    // Each cell's verdict, and how many calls it had had by then.
    let mut verdicts = BTreeMap::new();
    let (mut pids, mut cap_was_reached) = (Vec::new(), false);

    for round in 0.. {
        assert!(round < 60, "the run does not converge");
        // Too small at first, so that it has to hold against crashes too.
        let cap = Decimal::from(trials) * if cap_was_reached { Decimal::ONE } else { Decimal::new(2, 3) };
        let bridge = Bridge::new(&mock).image(image).args(["--max-cost", &cap.to_string()]).path("--output-dir", &out);
        let mut bridge = bridge.spawn();
        pids.push(bridge.pid());
        let stdout = bridge.stdout.take().unwrap();
        let lines = Arc::new(Mutex::new(Vec::new()));
        let (read, seen_by) = (lines.clone(), mock.clone());
        let reader = std::thread::spawn(move || {
            for line in stdout.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()).map(Line) {
                let calls = seen_by.calls_of(line.subject()).len();
                read.lock().unwrap().push((line, calls));
            }
        });
        (0..trials).for_each(|index| bridge.send(&request(index)));
        let kill_after = (round < 5).then(|| verdicts.len() + trials / 10 + random.usize(..trials / 10));
        let written = || lines.lock().unwrap().len();
        while written() < kill_after.unwrap_or(trials).min(trials) {
            std::thread::sleep(Duration::from_millis(300));
            match random.u8(..8) {
                0 if round < 7 => bridge.cancel(&format!("t{}", written() + random.usize(..12))),
                1 if round < 7 => {
                    drop(random.choice(bridge.containers()).map(|id| docker::try_docker(&["kill", &id], &[])))
                }
                _ => {}
            }
        }
        if kill_after.is_some() {
            bridge.signal(Signal::KILL);
        }
        bridge.finish_unchecked();
        reader.join().unwrap();

        let lines = lines.lock().unwrap();
        let mut answered = std::collections::BTreeSet::new();
        for (line, calls) in lines.iter() {
            assert!(answered.insert(line.subject()), "two lines for {}", line.subject());
            cap_was_reached |= line.ending() == "run_budget";
            if line["outcome"]["kind"] != "infrastructure_failure" {
                assert!(matches!(line.ending(), "candidate" | "empty_reply"), "{}", line["outcome"]);
                assert_eq!(verdicts.entry(line.subject().to_owned()).or_insert((line.0.clone(), *calls)).0, line.0);
            } else {
                assert!(!verdicts.contains_key(line.subject()), "{} lost its verdict", line.subject());
            }
        }
        let ledger = std::fs::read_to_string(out.path().join("ledger.jsonl")).unwrap();
        let entries = ledger.lines().filter_map(|entry| serde_json::from_str::<Value>(entry).ok());
        let charges: BTreeMap<_, Decimal> =
            entries.map(|entry| (entry["call"].as_u64(), entry["usd"].as_str().unwrap().parse().unwrap())).collect();
        let (covered, bill) =
            (charges.values().sum::<Decimal>(), Decimal::new(*billed_calls.lock().unwrap() as i64, 3));
        println!("round {round}: {} verdicts, billed {bill}, booked or reserved {covered}, cap {cap}", verdicts.len());
        assert!(bill <= covered && covered <= cap);
        if verdicts.len() == trials {
            break;
        }
    }
    assert!(cap_was_reached);
    assert!(
        verdicts.iter().all(|(subject, (_, calls))| mock.calls_of(subject).len() == *calls),
        "a finished cell was paid for again"
    );
    soon("nothing is left", || pids.iter().all(|pid| docker::leftovers(*pid).is_empty()));
}

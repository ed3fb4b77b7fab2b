//! Seeded runs with every kind of fault at once. `SOAK_TRIALS=1000 cargo test soak` makes them long.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rust_decimal::Decimal;
use rustix::process::Signal;

use crate::support::mock::Call;
use crate::support::proxy::{Mode, Proxy};
use crate::support::*;

const TIMEOUT_S: u64 = 5;
const LONGER_THAN_THE_TIMEOUT: Duration = Duration::from_secs(TIMEOUT_S + 1);
const PATIENCE: Duration = Duration::from_secs(3600);

fn trial_count() -> usize {
    std::env::var("SOAK_TRIALS").map_or(40, |count| count.parse().unwrap())
}

fn index_of(call: &Call) -> u64 {
    call.subject[1..].parse().unwrap()
}

#[test]
fn every_cell_ends_once_and_the_bill_is_covered() {
    let image = need!(docker::shell());
    let trials = trial_count();
    let billed_calls = Arc::new(Mutex::new(0_usize));
    let bill = billed_calls.clone();
    let mock = Mock::new(move |call| {
        let mut random = fastrand::Rng::with_seed(index_of(call) * 1000 + call.turn as u64);
        let fault = random.u8(..40);
        *bill.lock().unwrap() += usize::from(fault > 1);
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
        Request::repository(&format!("t{index}")).set("agent.request_timeout_s", 3).set("agent.max_output_tokens", 400)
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
        let mut answered = BTreeSet::new();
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

/// What names one answer of the study, wherever it is stored.
fn mark(call: &Call) -> String {
    format!("<<{}/{}>>", call.subject, call.replies())
}

/// Some trials submit, some run out of turns, and one in 40 spins until its deadline.
fn scripted_answer(call: &Call) -> Reply {
    let (index, turn) = (index_of(call), call.replies() as u64);
    let mut random = fastrand::Rng::with_seed(index * 1000 + turn);
    let reply = match random.u8(..6) {
        _ if index % 40 == 7 && turn == 2 => run("while :; do :; done"),
        0 | 1 if turn > 2 => submit(),
        0 | 1 => run(&format!("for i in {{1..20000}}; do :; done; echo $i {turn} >> a.txt")),
        2 => run("sleep 0.1; wc -l a.txt >> counts"),
        3 => completion([mock::call("write_file", json!({"path": format!("new{turn}"), "content": mark(call)}))]),
        4 => run(r"printf '\0\377' >> binary; chmod +x a.txt"),
        _ => run("echo kept >> /scratch/state; cp /scratch/state state"),
    };
    reply.with("choices.0.message.content", mark(call))
}

fn failure(random: &mut fastrand::Rng) -> Reply {
    match random.u8(..5) {
        0 => Reply::error("429 Too Many Requests", "slow down"),
        1 => Reply::error("502 Bad Gateway", "upstream"),
        2 => Reply::Json(json!({"error": {"code": 503, "message": "overloaded"}})),
        3 => Reply::Cut,
        _ => Reply::Hangup,
    }
}

fn verdict_and_patch(line: &Line) -> (String, String) {
    let patch = if line.ending() == "candidate" { "candidate.patch" } else { "stopped/candidate.patch" };
    (line.ending().to_owned(), line.artifact(patch).to_owned())
}

/// The marks of the answers that the journals hold whole.
fn journaled_marks(out: &std::path::Path) -> BTreeSet<String> {
    let mut marks = BTreeSet::new();
    for (_, journal) in read_tree(out).into_iter().filter(|(path, _)| path.ends_with("turns.jsonl")) {
        let journal = String::from_utf8_lossy(&journal);
        let whole_lines = journal.rsplit_once('\n').unwrap_or_default().0;
        let found = whole_lines.split("<<").skip(1).filter_map(|rest| rest.split_once(">>"));
        marks.extend(found.map(|(mark, _)| format!("<<{mark}>>")));
    }
    marks
}

#[test]
fn no_trouble_changes_a_verdict_or_a_patch_or_has_an_answer_paid_twice() {
    let image = need!(docker::shell());
    let engine = need!(Proxy::start(None));
    let trials = trial_count();
    let request =
        |index| Request::repository(&format!("t{index}")).set("agent.max_turns", 6).set("limits.timeout_s", TIMEOUT_S);
    let requests: Vec<_> = (0..trials).map(request).collect();

    let quiet = Bridge::new(&Mock::new(scripted_answer)).image(image).patience(PATIENCE).args(["--jobs", "1"]);
    let expected = quiet.run(&requests).by_subject();
    let endings: BTreeSet<_> = expected.values().map(Line::ending).collect();
    assert_eq!(Vec::from_iter(endings), ["agent_deadline", "candidate", "turn_limit"]);

    // What was answered in this round, or journaled in an earlier one.
    let paid = Arc::new(Mutex::new(BTreeSet::new()));
    let paid_twice = Arc::new(Mutex::new(Vec::new()));
    let mock = Mock::new({
        let (paid, paid_twice) = (paid.clone(), paid_twice.clone());
        move |call| {
            let mut random = fastrand::Rng::with_seed(!(index_of(call) * 1000 + call.turn as u64));
            if random.u8(..10) == 0 {
                return failure(&mut random);
            }
            if !paid.lock().unwrap().insert(mark(call)) {
                paid_twice.lock().unwrap().push(mark(call));
            }
            scripted_answer(call)
        }
    });
    let out = tempfile::tempdir().unwrap();
    let start = || {
        let bridge = Bridge::new(&mock).image(image).patience(PATIENCE).env("DOCKER_HOST", &engine.host);
        bridge.args(["--jobs", "64"]).path("--output-dir", &out)
    };
    let let_it_work = || {
        let enough = mock.count() + trials / 3;
        eventually("more calls", PATIENCE / 6, || mock.count() >= enough);
    };

    let mut pids = Vec::new();
    for round in 0..3 {
        let bridge = start().stdout(std::process::Stdio::null());
        let input: String = requests.iter().map(|request| bridge.line(request)).collect();
        let mut bridge = bridge.spawn();
        let mut stdin = bridge.take_stdin();
        std::thread::spawn(move || stdin.write_all(input.as_bytes()));
        pids.push(bridge.pid());
        let_it_work();
        if round == 1 {
            engine.set(Mode::Silent);
        } else {
            bridge.signal(Signal::STOP);
        }
        std::thread::sleep(LONGER_THAN_THE_TIMEOUT);
        engine.set(Mode::Working);
        bridge.signal(Signal::CONT);
        let_it_work();
        bridge.signal(Signal::KILL);
        bridge.finish_unchecked();
        // The calls that were under way still reach the provider.
        std::thread::sleep(Duration::from_secs(1));
        *paid.lock().unwrap() = journaled_marks(out.path());
    }
    let found = start().run(&requests).by_subject();

    for (subject, line) in &expected {
        assert_eq!(verdict_and_patch(found[subject].ends(line.ending())), verdict_and_patch(line), "{subject}");
    }
    assert_eq!(*paid_twice.lock().unwrap(), [""; 0]);
    assert!(found.values().any(|line| line.json("result.json")["continued"] == true));
    soon("nothing is left", || pids.iter().all(|pid| docker::leftovers(*pid).is_empty()));
}

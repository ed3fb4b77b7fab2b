//! The engine as the `docker` command sees it, and the test images.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};

/// The shell image is made of this machine's own programs, so that the tests need no registry.
const PROGRAMS: &str = "bash sh cat chmod chrt cp dd env grep head id ln ls mkdir mkfifo mv nohup prlimit renice rm \
    seq setsid sleep stty tail taskset touch tr truncate wc yes chown nproc";

static SKIPPED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static ANSWERS: LazyLock<bool> = LazyLock::new(|| try_docker(&["version"], &[]).is_some());

pub fn try_docker(args: &[&str], input: &[u8]) -> Option<String> {
    let mut docker = Command::new("docker");
    let mut child =
        docker.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    child.stdin.take()?.write_all(input).ok()?;
    let output = child.wait_with_output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

#[track_caller]
pub fn docker(args: &[&str]) -> String {
    try_docker(args, &[]).unwrap_or_else(|| panic!("docker {args:?} failed"))
}

pub fn skip<T>(why: &str) -> Option<T> {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{why}");
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    // Past the test runner's capture.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
    let mut skipped = SKIPPED.lock().unwrap();
    if skipped.is_empty() {
        atexit(say_how_much_was_skipped);
    }
    skipped.insert(test);
    None
}

// SAFETY: this is the C library's signature.
unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn say_how_much_was_skipped() {
    let count = SKIPPED.lock().map_or(0, |skipped| skipped.len());
    let _ = writeln!(std::io::stderr(), "{count} of the tests that passed were SKIPPED, and prove nothing; see above.");
}

pub fn engine() -> Option<()> {
    if *ANSWERS { Some(()) } else { skip("no Docker engine answers") }
}

/// The ids of a bridge's containers, or the names of its volumes.
pub fn owned_by(pid: u32, kind: &str) -> Vec<String> {
    let list: &[&str] = match kind {
        "container" => &["ps", "--all", "--format", r#"{{.ID}} {{.Label "pier-bridge.owner"}}"#],
        _ => &["volume", "ls", "--format", r#"{{.Name}} {{.Label "pier-bridge.owner"}}"#],
    };
    let listed = if *ANSWERS { docker(list) } else { String::new() };
    let owned = listed.lines().filter(|line| line.contains(&format!("]/{pid}/")));
    owned.map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

pub fn leftovers(pid: u32) -> Vec<String> {
    [owned_by(pid, "container"), owned_by(pid, "volume")].concat()
}

pub fn shell() -> Option<&'static str> {
    static IMAGE: LazyLock<String> = LazyLock::new(|| import("shell", &[], &[]));
    engine().map(|()| IMAGE.as_str())
}

/// The shell image as a task's: its user is root, and its repository is `/app`.
pub fn task() -> Option<&'static str> {
    const FILES: [(&str, &str); 3] = [
        ("app/a.txt", "one\n"),
        ("etc/passwd", "root:x:0:0::/root:/bin/bash\nworker:x:1234:1235::/home/worker:/bin/bash\n"),
        ("tmp/.keep", ""),
    ];
    static IMAGE: LazyLock<String> = LazyLock::new(|| import("task", &FILES, &["WORKDIR /app"]));
    engine().map(|()| IMAGE.as_str())
}

/// An image that `tests/images` makes.
pub fn prebuilt(name: &str) -> Option<String> {
    engine()?;
    let image = format!("pier-test-{name}:1");
    try_docker(&["image", "inspect", &image], &[])
        .map(|_| image.clone())
        .or_else(|| skip(&format!("run tests/images for {image}")))
}

/// The shell image, with more files and Dockerfile instructions.
pub fn import(name: &str, files: &[(&str, &str)], instructions: &[&str]) -> String {
    let tag = super::request::reference(format!("{PROGRAMS}{files:?}{instructions:?}"));
    let image = format!("pier-test-{name}:{}", &tag[7..19]);
    if try_docker(&["image", "inspect", &image], &[]).is_some() {
        return image;
    }
    let mut tar = tar::Builder::new(Vec::new());
    let mut libraries = BTreeSet::new();
    for program in PROGRAMS.split(' ') {
        let path = ["/usr/bin", "/bin"]
            .iter()
            .map(|directory| PathBuf::from(directory).join(program))
            .find(|path| path.exists());
        let path = path.unwrap_or_else(|| panic!("this machine has no {program}"));
        tar.append_path_with_name(&path, format!("bin/{program}")).unwrap();
        let linked = String::from_utf8(Command::new("ldd").arg(path).output().unwrap().stdout).unwrap();
        libraries.extend(linked.split_whitespace().filter(|word| word.starts_with('/')).map(str::to_owned));
    }
    libraries.iter().for_each(|library| tar.append_path_with_name(library, &library[1..]).unwrap());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o777);
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    let changes = instructions.iter().flat_map(|instruction| ["--change", instruction]);
    let args: Vec<_> = ["import"].into_iter().chain(changes).chain(["-", &image]).collect();
    try_docker(&args, &tar.into_inner().unwrap()).expect("docker import");
    image
}

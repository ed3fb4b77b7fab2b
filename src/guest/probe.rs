//! The small programs that `qualify` runs in a sandbox, so that it needs nothing from the image.
//!
//! Each prints what happened, for the bridge to judge.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;

pub fn run(name: &str) -> io::Result<()> {
    let argument = std::env::args().nth(2).unwrap_or_default();
    let number = || argument.parse::<usize>().map_err(io::Error::other);
    let result = match name {
        "connect" => connect(&argument),
        "loopback" => {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|own| connect(&own.local_addr()?.to_string()))
        }
        "write" => fs::write(&argument, "probe").map(|()| "ok".into()),
        "read" => fs::read(&argument).map(|_| "ok".into()),
        "chown" => std::os::unix::fs::chown("/scratch", Some(number()? as u32), None).map(|()| "ok".into()),
        "allocate" => {
            std::hint::black_box(vec![1_u8; number()? * MIB]);
            Ok("ok".into())
        }
        "threads" => Ok(threads(number()?).to_string()),
        "fill" => fill(&argument),
        "spin" => Ok(format!("{:.2}", spin(Duration::from_millis(number()? as u64)))),
        _ => Err(io::Error::other("no such probe")),
    };
    io::stdout().write_all(result.unwrap_or_else(|error| error.to_string()).as_bytes())
}

fn connect(address: &str) -> io::Result<String> {
    TcpStream::connect_timeout(&address.parse().map_err(io::Error::other)?, Duration::from_secs(1)).map(|_| "ok".into())
}

/// How many threads start, of the number wanted.
fn threads(wanted: usize) -> usize {
    let idle = || std::thread::sleep(Duration::from_secs(60));
    (0..wanted).take_while(|_| std::thread::Builder::new().stack_size(64 << 10).spawn(idle).is_ok()).count()
}

/// How many whole MiB fit, of 24.
fn fill(path: &str) -> io::Result<String> {
    let mut file = File::create(path)?;
    let block = vec![1; MIB];
    let written = (0..24).take_while(|_| file.write_all(&block).is_ok()).count();
    fs::remove_file(path)?;
    Ok(written.to_string())
}

/// The share of one CPU that a busy loop gets.
fn spin(duration: Duration) -> f64 {
    let started = Instant::now();
    while started.elapsed() < duration {}
    let used = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    (used.tv_sec as f64 + used.tv_nsec as f64 / 1e9) / started.elapsed().as_secs_f64()
}

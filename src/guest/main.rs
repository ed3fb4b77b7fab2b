//! PID 1 of every sandbox. It runs commands, serves the file tools and reports what it sees.
//!
//! One thread and one `poll` loop: it must keep answering when the pids limit is used up, and it never waits on
//! anything that the agent controls.

mod command;
mod files;
mod grading;
mod harden;
mod logs;
mod observe;
mod probe;
mod processes;
mod server;
mod spawn;
mod storage;
mod stream;
mod terminal;
mod time;
mod transfer;
mod tunnel;
mod users;
mod variables;
mod worktree;

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use pier_bridge::frames::{PACK, PLACE, PRINT_VARIABLES, UNPACK};

/// The most that one source gets to say before the others have their turn.
const CHUNK_BYTES: usize = 64 << 10;

fn main() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Some((program, arguments)) = arguments.split_first() else {
        harden::protect_from_agent()?;
        return server::run();
    };
    match program.as_str() {
        PACK => transfer::pack(arguments),
        UNPACK => transfer::unpack(arguments),
        PLACE => arguments.iter().try_for_each(|directory| transfer::place(directory.as_ref())),
        PRINT_VARIABLES => print_variables(),
        probe => probe::run(probe),
    }
}

fn print_variables() -> io::Result<()> {
    let mut output = format!("\0{PRINT_VARIABLES}\0").into_bytes();
    for (name, value) in std::env::vars_os() {
        output.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
    }
    let mut stdout = io::stdout();
    stdout.write_all(&output)?;
    stdout.flush()
}

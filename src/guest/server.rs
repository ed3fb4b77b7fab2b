//! The guest's loop: waits for anything to happen, and then gives every part its turn.

use std::io;
use std::time::{Duration, Instant};

use pier_bridge::frames::{
    ARTIFACTS, Ask, CopyNewest, Halt, Launch, Observed, Places, Prepare, ProcessQuestion, Ran, Run, SetAgentEnv,
    SystemQuestion, ToGuest, USUAL_WORKING_COPY, VERIFIER_LOGS, Vitals,
};
use rustix::event::{PollFd, PollFlags};

use crate::command::Commands;
use crate::logs::LogWatcher;
use crate::processes::{Exit, Reaper};
use crate::spawn::Spawner;
use crate::storage::Storage;
use crate::stream::{Stream, poll_until};
use crate::terminal::Terminal;
use crate::time::Stopwatch;
use crate::tunnel::RelayPort;
use crate::{CHUNK_BYTES, files, grading, logs, observe, processes, storage, worktree};

struct Guest {
    stream: Stream,
    reaper: Reaper,
    spawner: Spawner,
    places: Places,
    cpus: f64,
    commands: Commands,
    installed: Option<InstalledAgent>,
    /// While a command or an installed agent runs.
    stopwatch: Option<Stopwatch>,
    /// Only in place.
    storage: Option<Storage>,
    /// At the first `Halt`, which lifts the limit for what follows the agent.
    agent_left_disk_full: Option<bool>,
}

/// What only an installed agent needs.
struct InstalledAgent {
    terminal: Terminal,
    tunnel: RelayPort,
    logs: LogWatcher,
}

pub fn run() -> io::Result<()> {
    let mut guest = Guest {
        stream: Stream::open()?,
        reaper: Reaper::new()?,
        spawner: Spawner::default(),
        places: Places::default(),
        cpus: 1.0,
        commands: Commands::default(),
        installed: None,
        stopwatch: None,
        storage: None,
        agent_left_disk_full: None,
    };
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        guest.wait();
        // Nothing below blocks, so it is all tried on every turn.
        guest.read_messages(&mut buffer)?;
        let exits = guest.reaper.reap();
        guest.keep_time();
        guest.hold_storage(&exits);
        guest.pump_command(&exits, &mut buffer);
        guest.pump_installed_agent(&exits, &mut buffer);
    }
}

impl Guest {
    fn wait(&self) {
        let mut sources = vec![PollFd::from_borrowed_fd(rustix::stdio::stdin(), PollFlags::IN), self.reaper.source()];
        sources.extend(self.commands.sources());
        let mut wakes = vec![self.stream.lease_end];
        wakes.extend(self.stopwatch.as_ref().map(Stopwatch::next_sample));
        if self.storage.is_some() && processes::any_exist() {
            wakes.push(Instant::now() + storage::WATCH_PERIOD);
        }
        if let Some(InstalledAgent { terminal, tunnel, logs }) = &self.installed {
            sources.extend(terminal.sources().chain(tunnel.sources()).chain(logs.source()));
            wakes.push(logs.next_look());
            wakes.extend(tunnel.call_begins().filter(|begins| *begins > Instant::now()));
        }
        poll_until(&mut sources, wakes.into_iter().fold(self.stream.lease_end, Instant::min));
    }

    fn read_messages(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.stream.read(buffer);
        while let Some(message) = self.stream.next()? {
            match (message, &mut self.installed) {
                (ToGuest::Lease(duration), _) => self.stream.renew(duration),
                (ToGuest::Ask(id, question), _) => self.begin(id, question, buffer),
                (ToGuest::Keys(keys), Some(installed)) => installed.terminal.type_in(&keys),
                (ToGuest::KeysEnded, Some(installed)) => installed.terminal.leave_unattended(),
                (ToGuest::Resize(size), Some(installed)) => installed.terminal.resize(size),
                (ToGuest::Tunnel(id, bytes), Some(installed)) => installed.tunnel.deliver(id, bytes),
                (_, None) => {}
            }
        }
        Ok(())
    }

    fn keep_time(&mut self) {
        let Some(stopwatch) = &mut self.stopwatch else { return };
        let call_begins = self.installed.as_ref().and_then(|installed| installed.tunnel.call_begins());
        stopwatch.set_calling(call_begins.is_some_and(|begins| begins <= Instant::now()), &self.stream);
        stopwatch.sample_if_due(&self.stream);
    }

    fn stop_stopwatch(&mut self) {
        if let Some(mut stopwatch) = self.stopwatch.take() {
            stopwatch.catch_up(&self.stream);
        }
    }

    fn hold_storage(&mut self, exits: &[Exit]) {
        let Some(storage) = &mut self.storage else { return };
        if !storage.is_in_doubt(!exits.is_empty()) {
            return;
        }
        let pause = storage.enforce(&self.stream);
        self.spawner.max_file_bytes = Some(storage.max_file_bytes());
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.leave_out(pause);
        }
    }

    fn pump_command(&mut self, exits: &[Exit], buffer: &mut [u8]) {
        let elapsed = self.stopwatch.as_ref().map_or(Duration::ZERO, |stopwatch| stopwatch.elapsed);
        let Some((id, ran)) = self.commands.pump(exits, elapsed, buffer) else { return };
        self.stop_stopwatch();
        let disk_is_full = self.working_copy_is_full() || self.scratch_is_full();
        self.stream.answer::<Run>(id, ran.map(|ran| Ran { disk_is_full, ..ran }));
    }

    fn pump_installed_agent(&mut self, exits: &[Exit], buffer: &mut [u8]) {
        let Some(InstalledAgent { terminal, tunnel, logs }) = &mut self.installed else { return };
        logs.pump(buffer, &self.stream);
        tunnel.pump(buffer, &self.stream);
        if let Some((id, status)) = terminal.pump(exits, buffer, &self.stream) {
            self.stop_stopwatch();
            self.stream.answer::<Launch>(id, status);
        }
    }

    fn begin(&mut self, id: u32, question: Ask, buffer: &mut [u8]) {
        match question {
            Ask::System(SystemQuestion::Prepare(prepare)) => {
                let observed = self.prepare(prepare);
                self.stream.answer::<Prepare>(id, observed);
            }
            Ask::System(SystemQuestion::SetAgentEnv(SetAgentEnv(env))) => {
                self.spawner.variables.agent = env;
                self.stream.answer::<SetAgentEnv>(id, Ok(()));
            }
            Ask::System(SystemQuestion::Halt(Halt)) => {
                let vitals = self.halt(buffer);
                self.stream.answer::<Halt>(id, Ok(vitals));
            }
            Ask::Process(ProcessQuestion::Run(run)) => match self.commands.start(id, run, &mut self.spawner) {
                Ok(()) => self.stopwatch = Some(Stopwatch::start(self.cpus)),
                Err(error) => self.stream.answer::<Run>(id, Err(error)),
            },
            Ask::Process(ProcessQuestion::Launch(launch)) => match self.launch(id, &launch) {
                Ok(()) => self.stopwatch = Some(Stopwatch::start(self.cpus)),
                Err(error) => self.stream.answer::<Launch>(id, Err(error)),
            },
            Ask::Process(ProcessQuestion::CopyNewest(CopyNewest { directory, prefix, suffixes, to })) => {
                let directory = self.spawner.home().join(directory);
                let copied = self.spawner.as_agent(|| logs::copy_newest(&directory, &prefix, &suffixes, &to));
                self.stream.answer::<CopyNewest>(id, copied);
            }
            Ask::File(question) => self.spawner.as_agent(|| files::answer(id, question, &self.places, &self.stream)),
            Ask::Tree(question) => worktree::answer(id, question, &self.places, &self.stream),
            Ask::Grading(question) => grading::answer(id, question, &self.stream),
        }
    }

    fn prepare(&mut self, prepare: Prepare) -> io::Result<Observed> {
        let places = &prepare.places;
        if places.in_place {
            if prepare.makes_working_copy {
                std::fs::create_dir_all(&places.working_copy)?;
            } else if !std::path::Path::new(&places.working_copy).is_dir() {
                return Err(io::Error::other(format!("the image has no directory {}", places.working_copy)));
            }
            for directory in [&places.scratch, VERIFIER_LOGS, ARTIFACTS] {
                grading::make_shared_directory(directory)?;
            }
        } else if places.links_usual_working_copy() {
            std::os::unix::fs::symlink(&places.working_copy, USUAL_WORKING_COPY)?;
        }
        self.spawner = Spawner::new(&prepare)?;
        self.limit_storage(prepare.storage_bytes);
        self.places = prepare.places;

        let mut observed = observe::sandbox(&self.places);
        if let Some(user) = &self.spawner.agent_user {
            (observed.uid, observed.gid) = (user.uid, user.gid);
            observed.has_bashrc = self.spawner.home().join(".bashrc").is_file();
        }
        observed.has_shell = self.spawner.variables.shell.is_some();
        observed.disk_bytes = self.storage.as_ref().map_or(0, Storage::limit);
        if observed.cpus > 0.0 {
            self.cpus = observed.cpus;
        }
        Ok(observed)
    }

    fn limit_storage(&mut self, bytes: Option<u64>) {
        self.storage = bytes.map(Storage::new);
        self.spawner.max_file_bytes = bytes;
    }

    fn launch(&mut self, id: u32, launch: &Launch) -> io::Result<()> {
        self.spawner.as_agent(|| {
            launch.directories.iter().try_for_each(std::fs::create_dir_all)?;
            launch.files.iter().try_for_each(|(path, content)| std::fs::write(path, content))
        })?;
        let (tunnel, logs) = (RelayPort::listen()?, LogWatcher::new());
        let terminal = Terminal::start(id, &launch.argv, launch.attended, &mut self.spawner)?;
        self.installed = Some(InstalledAgent { terminal, tunnel, logs });
        Ok(())
    }

    fn halt(&mut self, buffer: &mut [u8]) -> Vitals {
        processes::kill_all();
        self.commands = Commands::default();
        self.stopwatch = None;
        if let Some(installed) = &mut self.installed {
            installed.terminal.drain(buffer, &self.stream);
            installed.tunnel.close();
            installed.logs.send_everything(&self.stream);
        }
        let is_full = self.working_copy_is_full();
        let vitals = Vitals {
            peak_memory_bytes: observe::peak_memory_bytes(),
            working_copy_is_full: *self.agent_left_disk_full.get_or_insert(is_full),
            scratch_is_full: self.scratch_is_full(),
        };
        self.limit_storage(self.storage.as_ref().map(Storage::limit));
        vitals
    }

    fn working_copy_is_full(&self) -> bool {
        match &self.storage {
            Some(storage) => storage.is_full,
            None => observe::is_full(self.places.submission()),
        }
    }

    fn scratch_is_full(&self) -> bool {
        self.storage.is_none() && observe::is_full(&self.places.scratch)
    }
}

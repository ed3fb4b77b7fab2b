//! Puts files and variables into a running sandbox, and carries artifacts from one to another.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::archive;
use super::handle::Sandbox;
use super::loss::{Loss, OrRefusal};
use super::plan::git_identity;
use crate::contract::{ArtifactPath, Entry, Mode, OurFailure, Package, SafePath, Tree};
use crate::frames::{
    GUEST, MakeWorkingCopy, PACK, PACK_EXCLUDE, PLACE, PRINT_VARIABLES, Program, ReadPacked, Run, UNPACK, WritePacked,
};
use crate::off_thread::off_thread;

const PIECE_BYTES: usize = 1 << 20;
const COPY_TIMEOUT: Duration = Duration::from_secs(600);
const BASHRC_TIMEOUT: Duration = Duration::from_secs(60);
/// They describe the shell that printed them.
const SHELLS_OWN_VARIABLES: [&str; 5] = ["_", "OLDPWD", "PS1", "PWD", "SHLVL"];

impl Sandbox {
    /// Makes the working copy or, in place, writes only the task's files.
    pub async fn install_package(&self, package: &Package) -> Result<(), OurFailure> {
        if self.plan.places.in_place {
            let entry = |(path, text): (&str, &str)| Some((SafePath::new(path).ok()?, Entry::plain(text.to_owned())));
            let files = package.task_files().filter_map(entry).collect();
            let placed = self.place(&self.plan.places.package, files).await.map_err(Loss::into_start_failure)?;
            return placed.map_err(OurFailure::ContainerStart);
        }
        let task_files: Vec<_> = package.task_files().map(|(path, _)| path.to_owned()).collect();
        let expected = package.repository.len() + task_files.len();
        let found = self.set_up(MakeWorkingCopy { task_files }).await?;
        if found != expected {
            let why = format!("the sandbox has {found} of the package's {expected} files; was its volume pruned?");
            return Err(OurFailure::ContainerStart(why));
        }
        Ok(())
    }

    /// The variables that the user of an image in place has in a terminal, where `~/.bashrc` may activate a toolchain.
    pub async fn shell_variables(&self, has_bashrc: bool) -> Result<Vec<(String, String)>, OurFailure> {
        let mut variables = BTreeMap::from_iter(git_identity());
        if has_bashrc {
            let argv = ["bash", "-i", "-c", &format!("{GUEST} {PRINT_VARIABLES}")].map(String::from);
            let ran = self.ask(Run::new(Program::Argv(argv.into()), BASHRC_TIMEOUT, PIECE_BYTES)).await;
            // An image can have the file and no bash.
            if let Ok(ran) = ran.map_err(Loss::into_start_failure)? {
                variables.extend(printed_variables(&String::from_utf8_lossy(&ran.output.head)));
            }
        }
        Ok(variables.into_iter().collect())
    }

    /// Replaces `directory` with `files`, of which `script` becomes executable.
    pub async fn place_with_script(&self, directory: &str, files: &Tree, script: &str) -> Result<OrRefusal<()>, Loss> {
        let mut files = files.clone();
        if let Some(entry) = files.get_mut(script).filter(|entry| entry.mode == Mode::File) {
            entry.mode = Mode::Executable;
        }
        self.place(directory, files).await
    }

    pub async fn empty(&self, directory: &str) -> Result<OrRefusal<()>, Loss> {
        self.place(directory, Tree::new()).await
    }

    async fn place(&self, directory: &str, files: Tree) -> Result<OrRefusal<()>, Loss> {
        let tar = off_thread(move || archive::of_tree(&files)).await;
        for (index, piece) in tar.chunks(PIECE_BYTES).enumerate() {
            let piece = WritePacked { offset: (index * PIECE_BYTES) as u64, bytes: tar.slice_ref(piece) };
            if let Err(why) = self.ask(piece).await? {
                return Ok(Err(why));
            }
        }
        self.run_guest_program(vec![PLACE.into(), directory.into()]).await
    }

    /// Copies what is at these paths to the same paths of `target`. Symlinks are not followed.
    pub async fn copy_to(&self, target: &Sandbox, artifacts: &[ArtifactPath]) -> Result<OrRefusal<()>, Loss> {
        let mut pack = vec![PACK.to_owned()];
        let mut unpack = vec![UNPACK.to_owned()];
        for ArtifactPath { path, exclude } in artifacts {
            pack.push(path.clone());
            pack.extend(exclude.iter().flat_map(|pattern| [PACK_EXCLUDE.into(), pattern.clone()]));
            unpack.push(path.clone());
        }
        if let Err(why) = self.run_guest_program(pack).await? {
            return Ok(Err(why));
        }
        let mut offset = 0;
        loop {
            let bytes: Bytes = self.demand(ReadPacked { offset }).await?;
            let length = bytes.len() as u64;
            if length == 0 {
                return target.run_guest_program(unpack).await;
            }
            target.demand(WritePacked { offset, bytes }).await?;
            offset += length;
        }
    }

    async fn run_guest_program(&self, arguments: Vec<String>) -> Result<OrRefusal<()>, Loss> {
        let argv = [vec![GUEST.to_owned()], arguments].concat();
        let run = Run { user: Some("0:0".into()), ..Run::new(Program::Argv(argv), COPY_TIMEOUT, 500) };
        Ok(match self.ask(run).await? {
            Ok(ran) if ran.exit == Some(0) => Ok(()),
            Ok(ran) => Err(format!("files could not be copied: {}", String::from_utf8_lossy(&ran.output.head))),
            Err(why) => Err(why),
        })
    }
}

/// Whatever `.bashrc` itself printed comes before the mark.
fn printed_variables(output: &str) -> impl Iterator<Item = (String, String)> {
    let mut pieces: Vec<_> = output.split('\0').skip_while(|piece| *piece != PRINT_VARIABLES).collect();
    // Each variable ends in a NUL, so what follows the last one is none.
    pieces.pop();
    let variables = pieces.into_iter().filter_map(|piece| piece.split_once('='));
    variables.filter(|(name, _)| !SHELLS_OWN_VARIABLES.contains(name)).map(|(name, value)| (name.into(), value.into()))
}

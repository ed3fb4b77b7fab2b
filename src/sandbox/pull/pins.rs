//! Which image each name stood for when it was first seen: in this run, or in the output directory's earlier ones.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::reference::Reference;
use crate::contract::Ref;
use crate::off_thread::off_thread;
use crate::sandbox::image::Image;

pub const FILE_NAME: &str = "images.jsonl";

pub struct Pins {
    by_name: Mutex<HashMap<String, Pin>>,
    file: Option<PathBuf>,
}

/// One line of the file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Pin {
    name: String,
    pub id: Ref,
    workdir: String,
    /// The name under which its registry keeps it, wherever the tag moves.
    pub by_digest: Option<String>,
}

impl Pins {
    /// It blocks.
    pub fn open(output_dir: Option<&Path>) -> io::Result<Self> {
        let file = output_dir.map(|directory| directory.join(FILE_NAME));
        let bytes = match file.as_ref().map(std::fs::read) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error),
            Some(Ok(bytes)) => bytes,
            _ => Vec::new(),
        };
        // A crash can tear a line before any trial has relied on it. The next one must not run into it.
        if let Some(file) = &file
            && bytes.last().is_some_and(|byte| *byte != b'\n')
        {
            File::options().append(true).open(file)?.write_all(b"\n")?;
        }
        let pins = bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Pin>(line).ok());
        Ok(Self { by_name: Mutex::new(pins.map(|pin| (pin.name.clone(), pin)).collect()), file })
    }

    pub(super) fn get(&self, reference: &Reference) -> Option<Pin> {
        self.by_name.lock().get(&reference.to_string()).cloned()
    }

    /// The first image stands.
    pub(super) async fn add(&self, reference: &Reference, image: &Image) {
        if self.get(reference).is_some() {
            return;
        }
        let is_of_the_repository = |name: &&String| Reference::parse(name).repository() == reference.repository();
        let by_digest = image.names_by_digest.iter().find(is_of_the_repository).cloned();
        let pin = Pin { name: reference.to_string(), id: image.id.clone(), workdir: image.workdir.clone(), by_digest };
        self.by_name.lock().insert(pin.name.clone(), pin.clone());
        let Some(file) = self.file.clone() else { return };
        if let Err(error) = off_thread(move || append(&file, &pin)).await {
            log::warn!("cannot write {FILE_NAME}, so a resume will pull {reference} again: {error}");
        }
    }
}

impl Pin {
    /// All that a fingerprint and a configuration need of the image. No container can be made of it.
    pub fn into_outline(self) -> Image {
        Image {
            id: self.id,
            workdir: self.workdir,
            engine_id: String::new(),
            names_by_digest: Vec::new(),
            volumes: BTreeSet::new(),
            user: String::new(),
        }
    }
}

fn append(path: &Path, pin: &Pin) -> io::Result<()> {
    let mut line = serde_json::to_vec(pin)?;
    line.push(b'\n');
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(&line)?;
    file.sync_data()
}

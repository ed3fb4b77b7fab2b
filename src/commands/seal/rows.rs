//! SWE-bench rows. Only the problem statement reaches the model; the rest of a row holds the answer.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::files;
use super::limits::IN_PLACE;
use super::line::{Sealer, Task};
use crate::contract::{Environment, RepositorySource};

const WORKDIR: &str = "/testbed";

#[derive(Deserialize)]
pub struct Row {
    pub instance_id: String,
    problem_statement: String,
    image: Option<String>,
    image_name: Option<String>,
    docker_image: Option<String>,
}

pub struct BadRow {
    /// Where it starts, from 1.
    pub line: usize,
    pub why: String,
}

/// Reads JSON Lines or an array.
pub fn read(file: &Path) -> Result<Vec<Result<Row, BadRow>>> {
    const REMEDY: &str = "give SWE-bench rows as JSON Lines or a JSON array";
    let text = files::read_text(file).context(REMEDY)?;
    let rows = match text.trim_start().chars().next() {
        Some('[') => in_array(&text).context("it is not a JSON array")?,
        _ => one_after_another(&text),
    };
    ensure!(!rows.is_empty(), "it has no rows");
    // Any other file would get a refusal for each of its lines.
    ensure!(text.contains("instance_id"), "it has no instance_id; {REMEDY}");
    Ok(rows)
}

fn in_array(text: &str) -> serde_json::Result<Vec<Result<Row, BadRow>>> {
    let mut rows = Vec::new();
    let mut lines = LineCounter::new(text);
    for element in serde_json::from_str::<Vec<&RawValue>>(text)? {
        let offset = element.get().as_ptr().addr() - text.as_ptr().addr();
        rows.push(parse(element.get(), lines.at(offset)));
    }
    Ok(rows)
}

/// A row can span lines, as `jq` prints it. After one that is not JSON, the next line is a new start.
fn one_after_another(text: &str) -> Vec<Result<Row, BadRow>> {
    let mut rows = Vec::new();
    let mut lines = LineCounter::new(text);
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches(|character: char| character.is_whitespace() || character == '\u{feff}');
        let json = match serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>().next() {
            Some(Ok(value)) => value.get(),
            Some(Err(_)) => rest.lines().next().unwrap_or(rest),
            None => return rows,
        };
        rows.push(parse(json, lines.at(text.len() - rest.len())));
        rest = &rest[json.len()..];
    }
}

fn parse(json: &str, line: usize) -> Result<Row, BadRow> {
    if !json.starts_with('{') {
        return Err(BadRow { line, why: "a row must be a JSON object".into() });
    }
    let row = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
    row.map_err(|error| BadRow { line, why: format!("{error} of the row") })
}

/// Turns rising offsets into line numbers.
struct LineCounter<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl<'a> LineCounter<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    fn at(&mut self, offset: usize) -> usize {
        self.line += self.text[self.offset..offset].matches('\n').count();
        self.offset = offset;
        self.line
    }
}

impl Row {
    pub fn to_task(&self, sealer: &Sealer) -> Task {
        let environment = Environment {
            image: Some(sealer.image.map_or_else(|| self.image(), str::to_owned)),
            repository: RepositorySource::Image,
            workdir: Some(WORKDIR.into()),
            ..Environment::default()
        };
        let package = files::only_instruction(&self.problem_statement);
        Task::ungraded(sealer.limits.over(IN_PLACE), Some(environment), package)
    }

    fn image(&self) -> String {
        let named = [&self.image, &self.image_name, &self.docker_image].into_iter().flatten().find(|it| !it.is_empty());
        if let Some(image) = named {
            return image.clone();
        }
        // Docker Hub refuses `__` in a name.
        let id = self.instance_id.to_lowercase().replace("__", "_1776_");
        format!("swebench/sweb.eval.x86_64.{id}:latest")
    }
}

//! `pier-bridge configuration`: what each request would run with, without running it.

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};

use super::failed::Failed;
use crate::contract::{Line, Refused};
use crate::serve::{CLEAN_UP_TIME, Lines, write_line};
use crate::trial::{Bridge, Settings};

pub async fn run(settings: Settings) -> Result<ExitCode> {
    // A running bridge may hold the output directory, which has no say in a configuration.
    let bridge = Bridge::new(Settings { output_dir: None, ..settings })?;
    let mut any_rejected = false;
    for framed in Lines::new(std::io::stdin()) {
        let framed = framed.context("cannot read stdin").context(Failed)?;
        let refused = match framed.line {
            Line::Cancel(_) => continue,
            Line::Refused(refused) => refused,
            Line::Request(request) => {
                let cell_id = Some(request.cell.to_string());
                let configured = bridge.configuration(*request).await;
                match configured.map_err(|failure| anyhow!(failure.into_outcome().detail())).context(Failed)? {
                    Ok(configuration) => {
                        write_line(&configuration).context(Failed)?;
                        continue;
                    }
                    Err(rejection) => Refused { cell_id, rejection },
                }
            }
        };
        any_rejected = true;
        write_line(&bridge.models.routes.without_keys(refused).at(framed.number)).context(Failed)?;
    }
    bridge.close(CLEAN_UP_TIME).await;
    Ok(u8::from(any_rejected).into())
}

//! `pier-bridge check`.

use std::process::ExitCode;
use std::sync::mpsc::sync_channel;
use std::{panic, thread};

use anyhow::{Context, Result};

use super::failed::Failed;
use crate::contract::{CheckOutcome, CheckedLine, Line, Refused, Rejection, Request};
use crate::model::Routes;
use crate::serve::{Cells, Framed, Lines, write_line};
use crate::trial;

pub fn run(routes: &Routes) -> Result<ExitCode> {
    let cells = Cells::default();
    answer_each_line(routes, |request| {
        let unused = cells.check_unused(&request.cell);
        cells.use_up(&request.cell);
        Ok(unused)
    })
}

/// `accept` gets each request that passes the checks. Its rejection is the line's fault; its error ends the run.
pub fn answer_each_line(
    routes: &Routes,
    accept: impl Fn(&Request) -> Result<Result<(), Rejection>>,
) -> Result<ExitCode> {
    // The next line is parsed while this one is checked.
    let (parsed, lines) = sync_channel(0);
    let reader = thread::spawn(move || Lines::new(std::io::stdin()).try_for_each(|framed| parsed.send(framed).ok()));
    let mut status = ExitCode::SUCCESS;
    for framed in lines {
        let Framed { number, line, .. } = framed.context("cannot read stdin").context(Failed)?;
        let answer = match line {
            Line::Cancel(_) => continue,
            Line::Refused(refused) => routes.without_keys(refused).at(number),
            Line::Request(request) => {
                let cell_id = Some(request.cell.to_string());
                let accepted = match trial::check_for_a_live_run(routes, &request) {
                    Ok(_) => accept(&request).context(Failed)?,
                    Err(rejection) => Err(rejection),
                };
                match accepted {
                    Ok(()) => CheckedLine { cell_id, line: number, outcome: CheckOutcome::Accepted },
                    Err(rejection) => routes.without_keys(Refused { cell_id, rejection }).at(number),
                }
            }
        };
        if let CheckOutcome::Rejected(_) = answer.outcome {
            status = ExitCode::FAILURE;
        }
        write_line(&answer).context("cannot write to stdout").context(Failed)?;
    }
    // A reader that crashed must not pass for the end of the input.
    reader.join().unwrap_or_else(|crash| panic::resume_unwind(crash));
    Ok(status)
}

//! `pier-bridge check`.

use std::process::ExitCode;

use anyhow::{Context, Result};

use super::Failed;
use crate::contract::{CheckOutcome, CheckedLine, Line, Refused, Rejection, Request};
use crate::model::Routes;
use crate::serve::{Cells, Framed, Lines, write_line};
use crate::trial;

pub fn run(routes: &Routes) -> Result<ExitCode> {
    let cells = Cells::default();
    answer_each_line(routes, |request| Ok(cells.check_unused(&request.cell).map(|()| cells.use_up(&request.cell))))
}

/// `accept` gets each request that passes the checks. Its rejection is the line's fault; its error ends the run.
pub fn answer_each_line(
    routes: &Routes,
    accept: impl Fn(&Request) -> Result<Result<(), Rejection>>,
) -> Result<ExitCode> {
    let mut any_rejected = false;
    for framed in Lines::new(std::io::stdin()) {
        let Framed { number, line, .. } = framed.context("cannot read stdin").context(Failed)?;
        let checked = match line {
            Line::Cancel(_) => continue,
            Line::Refused(refused) => routes.without_keys(refused).at(number),
            Line::Request(request) => {
                let cell_id = Some(request.cell.to_string());
                match trial::check(routes, &request).map_or_else(|rejection| Ok(Err(rejection)), |_| accept(&request)) {
                    Ok(Ok(())) => CheckedLine { cell_id, line: number, outcome: CheckOutcome::Accepted },
                    Ok(Err(rejection)) => routes.without_keys(Refused { cell_id, rejection }).at(number),
                    Err(error) => return Err(error.context(Failed)),
                }
            }
        };
        any_rejected |= matches!(checked.outcome, CheckOutcome::Rejected(_));
        write_line(&checked).context("cannot write to stdout").context(Failed)?;
    }
    Ok(u8::from(any_rejected).into())
}

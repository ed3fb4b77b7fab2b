//! `pier-bridge check`.

use std::process::ExitCode;

use anyhow::{Context, Result};

use super::Failed;
use crate::contract::{CheckOutcome, CheckedLine, Line, Refused};
use crate::model::Routes;
use crate::serve::{Cells, Framed, Lines, write_line};
use crate::trial;

pub fn run(routes: &Routes) -> Result<ExitCode> {
    let cells = Cells::default();
    let mut any_rejected = false;
    for framed in Lines::new(std::io::stdin()) {
        let Framed { number, line, .. } = framed.context("cannot read stdin").context(Failed)?;
        let checked = match line {
            Line::Cancel(_) => continue,
            Line::Refused(refused) => Err(refused),
            Line::Request(request) => {
                match trial::check(routes, &request).and_then(|_| cells.check_unused(&request.cell)) {
                    Ok(()) => {
                        cells.use_up(&request.cell);
                        Ok(request.cell)
                    }
                    Err(rejection) => Err(Refused { cell_id: Some(request.cell.to_string()), rejection }),
                }
            }
        };
        let checked = match checked {
            Ok(cell) => CheckedLine { cell_id: Some(cell.to_string()), line: number, outcome: CheckOutcome::Accepted },
            Err(refused) => routes.without_keys(refused).at(number),
        };
        any_rejected |= matches!(checked.outcome, CheckOutcome::Rejected(_));
        write_line(&checked).context("cannot write to stdout").context(Failed)?;
    }
    Ok(u8::from(any_rejected).into())
}

//! `--pull`: images that are in the engine only for as long as trials need them.
//!
//! A trial takes one of the `loans`. That may `download` the image, and it leaves `claims` in the engine, from which
//! any bridge can tell what is to be removed. `pins` keep each name at one image.

mod claims;
mod credentials;
mod download;
mod loans;
mod pins;
mod reference;

pub(super) use claims::Claims;
pub(super) use loans::Loans;
pub use loans::{Loan, Located};
pub use pins::Pins;

//! Dollars as exact decimals.

use rust_decimal::Decimal;

/// The decimal that a float was written as. Refuses what no call can cost, so that sums cannot overflow.
pub fn usd(amount: f64) -> Option<Decimal> {
    if !(0.0..=1e9).contains(&amount) {
        return None;
    }
    amount.abs().to_string().parse().ok()
}

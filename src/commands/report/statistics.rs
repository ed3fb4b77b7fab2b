//! A mean over tasks, and its 95% interval.
//!
//! Each task gives one value, so its repeats are one cluster. The interval is Student's, over those values and one
//! made-up task at each end of the scale, as in Agresti and Coull's interval and Bonett and Price's for pairs. Without
//! the two, twenty failures in twenty would give "0 to 0".

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// Where rewards lie unless some are seen to lie outside.
    pub const UNIT: Self = Self { low: 0.0, high: 1.0 };

    pub fn including(self, value: f64) -> Self {
        Self { low: self.low.min(value), high: self.high.max(value) }
    }

    /// Where the difference of two values from this interval lies.
    pub fn of_differences(self) -> Self {
        let width = self.high - self.low;
        Self { low: -width, high: width }
    }
}

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// `scale` holds every value that is possible.
pub fn interval_of_mean(values: &[f64], scale: Interval) -> Option<Interval> {
    if values.is_empty() {
        return None;
    }
    let padded = [values, &[scale.low, scale.high]].concat();
    let count = padded.len() as f64;
    let centre = mean(&padded)?;
    let squares: f64 = padded.iter().map(|value| (value - centre).powi(2)).sum();
    let standard_error = (squares / (count - 1.0) / count).sqrt();
    let margin = student_quantile(padded.len() - 1) * standard_error;
    Some(Interval { low: (centre - margin).max(scale.low), high: (centre + margin).min(scale.high) })
}

/// The 97.5% point of Student's t, for two or more degrees of freedom.
fn student_quantile(degrees: usize) -> f64 {
    const SMALL: [f64; 5] = [4.302_653, 3.182_446, 2.776_445, 2.570_582, 2.446_912];
    // Fisher's expansion in powers of 1 / degrees (Abramowitz and Stegun, 26.7.5), at this point.
    const EXPANSION: [f64; 5] = [1.959_964, 2.372_271, 2.822_499, 2.555_850, 1.589_534];
    if let Some(quantile) = SMALL.get(degrees - 2) {
        return *quantile;
    }
    EXPANSION.iter().rev().fold(0.0, |sum, term| sum / degrees as f64 + term)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binary(solved: usize, tasks: usize) -> Vec<f64> {
        (0..tasks).map(|task| f64::from(task < solved)).collect()
    }

    /// The expected values in both tables are SciPy's.
    #[test]
    fn quantiles() {
        let table = [(2, 4.30265), (6, 2.44691), (7, 2.36462), (12, 2.17881), (114, 1.98099), (100_000, 1.95999)];
        for (degrees, expected) in table {
            assert!((student_quantile(degrees) - expected).abs() < 1e-4, "{degrees}");
        }
    }

    #[test]
    fn intervals() {
        let differences = Interval::UNIT.of_differences();
        let table = [
            (binary(1, 1), Interval::UNIT, 0.00000, 1.00000),
            (binary(0, 20), Interval::UNIT, 0.00000, 0.13998),
            (binary(113, 113), Interval::UNIT, 0.97408, 1.00000),
            (binary(250, 500), Interval::UNIT, 0.45611, 0.54389),
            (vec![0.0, 0.25, 0.5, 0.5, 0.75, 1.0, 0.25, 0.0], Interval::UNIT, 0.14476, 0.70524),
            (vec![0.0; 30], differences, -0.09158, 0.09158),
            (vec![1.0, 0.5, 0.0, -0.5, 1.0, 0.5, 0.0], differences, -0.26951, 0.82507),
            (vec![3.0, 7.0, 10.0, 4.0, 5.0], Interval::UNIT.including(10.0), 2.15838, 8.98448),
        ];
        for (values, scale, low, high) in table {
            let found = interval_of_mean(&values, scale).expect("there are values");
            assert!((found.low - low).abs() < 1e-4 && (found.high - high).abs() < 1e-4, "{values:?}: {found:?}");
        }
        assert_eq!(interval_of_mean(&[], Interval::UNIT), None);
    }

    /// Exactly, from the binomial distribution, over true rates from 1% to 99%.
    #[test]
    fn the_interval_covers_the_true_rate() {
        for tasks in [3, 10, 30, 113] {
            let intervals: Vec<_> =
                (0..=tasks).filter_map(|solved| interval_of_mean(&binary(solved, tasks), Interval::UNIT)).collect();
            let mut coverages = Vec::new();
            for percent in 1..100 {
                let rate = f64::from(percent) / 100.0;
                let mut chance = (1.0 - rate).powi(tasks as i32);
                let mut coverage = 0.0;
                for (solved, interval) in intervals.iter().enumerate() {
                    if (interval.low..=interval.high).contains(&rate) {
                        coverage += chance;
                    }
                    chance *= (tasks - solved) as f64 / (solved + 1) as f64 * rate / (1.0 - rate);
                }
                assert!(coverage > 0.9, "{tasks} tasks at {rate}: {coverage}");
                coverages.push(coverage);
            }
            assert!(mean(&coverages) > Some(0.945), "{tasks} tasks");
        }
    }
}

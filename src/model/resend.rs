//! When a call that gave nothing is sent again.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// The failures of one call.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    pub first_failure: Option<Instant>,
    pub failures: u32,
}

impl Backoff {
    /// Counts a failure. Gives the pause before the next attempt, or `None` once `patience` is used up.
    pub fn after_failure(&mut self, retry_after: Option<Duration>, patience: Duration) -> Option<Duration> {
        let waited = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let left = patience.checked_sub(waited).filter(|left| !left.is_zero())?;
        let doubled = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failures)).min(LONGEST_PAUSE);
        self.failures += 1;
        // Calls that failed together should not come back together.
        let own = doubled.mul_f64(0.5 + fastrand::f64() / 2.0);
        match retry_after {
            Some(asked) if asked > left => None,
            // The provider knows best, but a `Retry-After` of 0 must not make a busy loop.
            Some(asked) => Some((asked + own / 8).min(left)),
            None => Some(own.min(left)),
        }
    }
}

/// The header holds seconds or a date.
pub fn parse_retry_after(header: &str, now: jiff::Timestamp) -> Option<Duration> {
    if let Ok(seconds) = header.trim().parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header).ok()?;
    Some(date.duration_since(now).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEN_MINUTES: Duration = Duration::from_secs(600);

    async fn pauses(retry_after: Option<u64>, patience: Duration) -> Vec<Duration> {
        let mut backoff = Backoff::default();
        let mut pauses = Vec::new();
        while let Some(pause) = backoff.after_failure(retry_after.map(Duration::from_secs), patience) {
            tokio::time::sleep(pause).await;
            pauses.push(pause);
        }
        pauses
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_until_the_patience_is_used_up() {
        let pauses = pauses(None, TEN_MINUTES).await;
        assert!(pauses[0] <= FIRST_PAUSE && pauses[8] >= LONGEST_PAUSE / 2);
        assert!(pauses.iter().all(|pause| *pause <= LONGEST_PAUSE));
        assert_eq!(pauses.iter().sum::<Duration>().as_secs_f64().round(), 600.0);
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_is_never_cut_short() {
        let asked = pauses(Some(250), TEN_MINUTES).await;
        assert_eq!(asked.iter().map(Duration::as_secs).collect::<Vec<_>>(), [250, 250]);
        assert_eq!(pauses(Some(601), TEN_MINUTES).await, []);
        assert!(pauses(Some(0), TEN_MINUTES).await.len() < 400);
        assert_eq!(pauses(Some(0), Duration::ZERO).await, []);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2027-01-02T10:00:00Z".parse().unwrap();
        let cases = [
            ("2", Some(2000)),
            ("0.5", Some(500)),
            ("Sat, 02 Jan 2027 10:00:30 GMT", Some(30_000)),
            ("Sat, 02 Jan 2027 09:00:00 GMT", Some(0)),
            ("-1", None),
            ("1e99", None),
            ("soon", None),
        ];
        for (header, milliseconds) in cases {
            assert_eq!(parse_retry_after(header, now), milliseconds.map(Duration::from_millis), "{header}");
        }
    }
}

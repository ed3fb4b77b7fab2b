//! A route's prices: what a call has cost, and what it can cost at most.

use rust_decimal::Decimal;

use super::response::StatedUsage;

/// In USD per million tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prices {
    pub prompt: Decimal,
    pub completion: Decimal,
    pub cache_read: Decimal,
    pub cache_write: Decimal,
}

/// How long a request asks for its prompt to be cached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheLife {
    Usual,
    /// An hour or more.
    Long,
}

impl Prices {
    /// What Anthropic and OpenAI charge for a cache write, as a share of the prompt price.
    pub const CACHE_WRITE_SHARE: Decimal = Decimal::from_parts(125, 0, 0, false, 2);

    pub fn is_free(&self) -> bool {
        [self.prompt, self.completion, self.cache_read, self.cache_write].iter().all(Decimal::is_zero)
    }

    /// `None` if a token count is missing.
    pub fn cost(&self, usage: &StatedUsage) -> Option<Decimal> {
        let prompt = usage.tokens.prompt_tokens?;
        let read = usage.tokens.cached_tokens.unwrap_or(0).min(prompt);
        let written = usage.cache_writes.min(prompt - read);
        let written_for_long = usage.long_cache_writes.min(written);
        let output = usage.tokens.completion_tokens?.max(usage.all_but_prompt);
        Some(bill(&[
            (prompt - read - written, self.prompt),
            (read, self.cache_read),
            (written - written_for_long, self.cache_write),
            (written_for_long, self.long_cache_write()),
            (output, self.completion),
        ]))
    }

    /// A cache can miss at any time, and then the whole prompt is written to it.
    pub fn worst_case(&self, prompt_tokens: u64, cache_life: CacheLife, max_output_tokens: u32) -> Decimal {
        let write = match cache_life {
            CacheLife::Usual => self.cache_write,
            CacheLife::Long => self.long_cache_write(),
        };
        let dearest = write.max(self.prompt).max(self.cache_read);
        bill(&[(prompt_tokens, dearest), (max_output_tokens.into(), self.completion)])
    }

    fn long_cache_write(&self) -> Decimal {
        self.cache_write.max(self.prompt * Decimal::TWO)
    }
}

fn bill(tokens_at_price: &[(u64, Decimal)]) -> Decimal {
    let sum: Decimal = tokens_at_price.iter().map(|&(tokens, price)| Decimal::from(tokens) * price).sum();
    (sum / Decimal::from(1_000_000)).normalize()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::api::Api;
    use crate::model::money::usd;

    fn prices() -> Prices {
        let price = |amount| usd(amount).unwrap();
        Prices { prompt: price(2.0), completion: price(10.0), cache_read: price(0.2), cache_write: price(2.5) }
    }

    #[test]
    fn a_cost_counts_each_token_once_at_its_own_price() {
        let details = json!({"cached_tokens": 600, "cache_write_tokens": 200});
        let lives = json!({"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 100});
        let cases = [
            (Api::Chat, json!({"prompt_tokens": 1000, "completion_tokens": 10}), Some(0.0021)),
            (Api::Chat, json!({"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1100}), Some(0.003)),
            (
                Api::Chat,
                json!({"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": details}),
                Some(0.00102),
            ),
            (
                Api::Chat,
                json!({"prompt_tokens": 10, "completion_tokens": 0, "prompt_tokens_details": details}),
                Some(0.000002),
            ),
            (
                Api::Responses,
                json!({"input_tokens": 1000, "output_tokens": 0, "input_tokens_details": details}),
                Some(0.00102),
            ),
            (
                Api::Messages,
                json!({
                    "input_tokens": 200, "output_tokens": 10, "cache_read_input_tokens": 600,
                    "cache_creation_input_tokens": 200, "cache_creation": lives,
                }),
                Some(0.00127),
            ),
            (Api::Chat, json!({"prompt_tokens": 1000}), None),
        ];
        for (api, usage, cost) in cases {
            assert_eq!(prices().cost(&StatedUsage::read(api, &usage)), cost.and_then(usd), "{usage}");
        }
    }

    #[test]
    fn the_worst_case_writes_the_whole_prompt_to_the_cache() {
        assert_eq!(Some(prices().worst_case(1000, CacheLife::Usual, 100)), usd(0.0035));
        assert_eq!(Some(prices().worst_case(1000, CacheLife::Long, 100)), usd(0.005));
    }
}

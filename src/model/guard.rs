//! Judges a provider's answer, failing closed. No I/O: a replayed answer goes through the same code.

use std::fmt::Display;
use std::sync::OnceLock;

use rust_decimal::Decimal;
use serde_json::Value;

use super::api::Api;
use super::errors::{ProviderError, Trouble};
use super::known_keys;
use super::outgoing::Release;
use super::response::{Finish, Malformed, Outline, Response, StatedUsage};
use super::route::Route;
use crate::chat::Message;
use crate::contract::{Fault, GaveUp, Stop};
use crate::evidence::{Answer, Tokens};

pub struct Guard<'a> {
    pub route: &'a Route,
    pub api: Api,
    /// The first model name that came back, on a route that is no router.
    pub model: &'a OnceLock<String>,
    pub release: Release,
}

pub struct Judgement {
    pub bill: Bill,
    pub ruling: Result<Accepted, Failure>,
}

/// A provider bills for malformed replies too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bill {
    pub tokens: Tokens,
    /// `None` when it is not known.
    pub cost: Option<Decimal>,
    pub is_computed: bool,
}

pub struct Accepted {
    pub message: Message,
    pub finish: Finish,
    pub json: Value,
}

#[derive(Debug)]
pub struct Failure {
    pub trouble: Trouble,
    /// What it is called, unless it is the model's.
    pub fault: Fault,
    pub words: String,
}

/// What decides whose failure a trouble is.
#[derive(Clone, Copy)]
pub struct Standing {
    pub has_answered: bool,
    /// The rules of an unbound trial.
    pub forgives: bool,
}

impl Failure {
    fn new(trouble: Trouble, fault: Fault, words: impl Display) -> Self {
        Self { trouble, fault, words: words.to_string() }
    }

    /// Until the model has answered, the prompt is all the task's.
    pub fn stop(&self, Standing { has_answered, forgives }: Standing) -> Stop {
        match self.trouble {
            Trouble::Overflow if has_answered || !forgives => GaveUp::ConversationLimit.into(),
            Trouble::Overflow => self.fault.because(format!("the first call overflows the context: {}", self.words)),
            Trouble::Filter if has_answered && forgives => GaveUp::ContentFilter.into(),
            Trouble::LongReply if forgives => GaveUp::OutputSizeLimit.into(),
            Trouble::BadToolCall => GaveUp::InvalidToolCall.into(),
            Trouble::TokenCap => GaveUp::OutputTokenLimit.into(),
            _ => self.fault.because(&self.words),
        }
    }

    /// Every later call would fail too, or be billed for nothing.
    pub fn closes_the_route(&self) -> bool {
        matches!(self.trouble, Trouble::BadKey | Trouble::NoCredit | Trouble::Untrusted)
    }
}

impl Guard<'_> {
    pub fn judge(&self, answer: &Answer) -> Judgement {
        let failed =
            |bill, trouble, fault, words: &str| Judgement { bill, ruling: Err(Failure::new(trouble, fault, words)) };
        match answer {
            Answer::Http { status, body } => self.judge_response(*status, body),
            Answer::Unreachable { why } => {
                let words = format!("cannot connect to {}: {why}", self.route.endpoint);
                failed(self.no_bill(), Trouble::Transient, Fault::TransportFailure, &words)
            }
            Answer::Refused { fault, why } => failed(self.no_bill(), Trouble::Other, *fault, why),
            Answer::Broken { fault, why } => {
                failed(self.bill(&StatedUsage::default()), Trouble::Transient, *fault, why)
            }
            Answer::Oversized { outline } => {
                let outline = Outline::read(self.api, outline);
                let trouble = match outline.finish {
                    Finish::TokenCap => Trouble::TokenCap,
                    _ if outline.is_reply_too_long => Trouble::LongReply,
                    _ => Trouble::Other,
                };
                let words = "the response is over agent.max_response_bytes";
                failed(self.bill(&outline.usage), trouble, Fault::ResponseLimit, words)
            }
        }
    }

    fn judge_response(&self, status: u16, text: &str) -> Judgement {
        let response = Response::read(self.api, text);
        // No tokens were made, unless the request timed out on the way.
        let was_refused = (400..500).contains(&status) && status != 408;
        // A provider that bills for an error states its usage. A proxy's page says nothing either way.
        let is_only_an_error = response.error.is_some() && !response.usage.is_stated && response.message.is_err();
        let bill = match self.bill(&response.usage) {
            Bill { cost: None, .. } if was_refused || is_only_an_error => self.no_bill(),
            bill => bill,
        };
        let ruling = match status {
            200 => self.accept(response),
            _ => Err(refusal(status, &response.error.unwrap_or_else(|| ProviderError::from_text(text)))),
        };
        Judgement { bill, ruling }
    }

    fn bill(&self, usage: &StatedUsage) -> Bill {
        let tokens = usage.tokens;
        if self.route.kind.is_router() {
            return Bill { tokens, cost: usage.cost, is_computed: false };
        }
        let cost = match self.route.prices() {
            Some(prices) if prices.is_free() => Some(Decimal::ZERO),
            Some(prices) => prices.cost(usage),
            None => None,
        };
        Bill { tokens, cost, is_computed: cost.is_some() }
    }

    fn no_bill(&self) -> Bill {
        Bill { tokens: Tokens::ZERO, cost: self.route.prices().map(|_| Decimal::ZERO), is_computed: false }
    }

    fn accept(&self, response: Response) -> Result<Accepted, Failure> {
        if response.finish != Finish::MalformedCall {
            self.check_for_errors(&response)?;
        }
        if let Err(malformed) = &response.message {
            return Err(malformed_response(malformed));
        }
        self.check_identity(&response)?;
        if response.finish == Finish::MalformedCall {
            return Err(Failure::new(Trouble::BadToolCall, Fault::ProviderError, "the tool call is malformed"));
        }
        self.check_usage(&response.usage)?;
        if self.route.kind.is_router() {
            self.check_for_additions(&response)?;
        }
        let message = response.message.map_err(|malformed| malformed_response(&malformed))?;
        Ok(Accepted { message, finish: response.finish, json: response.json })
    }

    fn check_for_errors(&self, response: &Response) -> Result<(), Failure> {
        if let Some(error) = response.error.as_ref().or(response.reply_error.as_ref()) {
            let words = format!("an error inside HTTP 200: {}", error.message);
            return Err(Failure::new(error.trouble(200), Fault::ProviderError, words));
        }
        if response.finish == Finish::Error {
            return Err(Failure::new(Trouble::Transient, Fault::ProviderError, "the generation ended with an error"));
        }
        if response.is_blank() && self.release == Release::Current {
            let words = "the response has no content, no tokens and no finish reason";
            return Err(Failure::new(Trouble::Transient, Fault::ProviderResponse, words));
        }
        Ok(())
    }

    fn check_identity(&self, response: &Response) -> Result<(), Failure> {
        let untrusted = |words: String| Err(Failure::new(Trouble::Untrusted, Fault::ProviderIdentity, words));
        let route = self.route;
        let Some(model) = &response.model else { return untrusted("the response names no model".into()) };
        let is_declared = |name: &String| *name == route.model || route.model_aliases.contains(name);
        if !route.kind.is_router() {
            let pinned = self.model.get_or_init(|| model.clone());
            if model == pinned || (is_declared(model) && is_declared(pinned)) {
                return Ok(());
            }
            return untrusted(format!(
                "the response is from model {model:?}, and this run's first was from {pinned:?}; if they are the same, \
                 add both to the route's model_aliases"
            ));
        }
        if !is_declared(model) {
            return untrusted(format!(
                "the response is from model {model:?}, not {:?}; if that is its dated name, add it to the route's model_aliases",
                route.model
            ));
        }
        if response.provider != route.provider_name {
            let provider = response.provider.as_deref().unwrap_or("nobody");
            let pinned = route.provider_name.as_deref().unwrap_or_default();
            return untrusted(format!("the response is from provider {provider:?}, not {pinned:?}"));
        }
        Ok(())
    }

    fn check_usage(&self, usage: &StatedUsage) -> Result<(), Failure> {
        let missing = |words| Err(Failure::new(Trouble::Other, Fault::ProviderUsage, words));
        if usage.tokens.prompt_tokens.is_none() || usage.tokens.completion_tokens.is_none() {
            return missing("the response's token counts are missing or invalid");
        }
        if self.route.kind.is_router() && usage.cost.is_none() {
            return missing("the response's cost is missing or invalid");
        }
        Ok(())
    }

    fn check_for_additions(&self, response: &Response) -> Result<(), Failure> {
        if let (Some(plugin), Release::Current) = (&response.plugin, self.release) {
            let words = format!("OpenRouter's {plugin:?} touched the call; turn it off in the account's settings");
            return Err(Failure::new(Trouble::Untrusted, Fault::ProviderPlugin, words));
        }
        known_keys::check(self.api, &response.json, &self.route.extra_fields)
            .map_err(|unknown| Failure::new(Trouble::Untrusted, Fault::UnexpectedField, unknown))
    }
}

fn malformed_response(malformed: &Malformed) -> Failure {
    let trouble = match malformed {
        Malformed::NoObject | Malformed::NoReply(_) | Malformed::Choices(0) => Trouble::Transient,
        // The model did answer, and must not be asked again.
        Malformed::Choices(_) | Malformed::Message => Trouble::Other,
    };
    Failure::new(trouble, Fault::ProviderResponse, malformed)
}

fn refusal(status: u16, error: &ProviderError) -> Failure {
    if (300..400).contains(&status) {
        let words = format!("HTTP {status}: the guard follows no redirect");
        return Failure::new(Trouble::Other, Fault::ProviderResponse, words);
    }
    let trouble = error.trouble(status);
    let hint = match (trouble, status) {
        (Trouble::BadKey, _) => "; check the API key",
        (Trouble::NoCredit, _) => "; the account is out of credit",
        (_, 404) => "; the model may be retired, or no endpoint meets the route's provider, prices and data policy",
        (_, 402 | 429) => "; try fewer --jobs",
        (Trouble::BadRequest, _) if error.message.contains("max_completion_tokens") => {
            "; see the route's token_limit_field"
        }
        _ => "",
    };
    Failure::new(trouble, Fault::ProviderError, format!("HTTP {status}: {}{hint}", error.message.trim_end_matches('.')))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::money::usd;

    /// A sound response, with some of its members replaced.
    fn response(changes: &[(&str, Value)]) -> Answer {
        let mut body = json!({
            "model": "m",
            "provider": "P",
            "choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.5},
        });
        for (name, value) in changes {
            body[name] = value.clone();
        }
        http(200, &body.to_string())
    }

    fn http(status: u16, body: &str) -> Answer {
        Answer::Http { status, body: body.into() }
    }

    fn judge(route: &Route, model: &OnceLock<String>, answer: &Answer) -> Judgement {
        Guard { route, api: Api::Chat, model, release: Release::Current }.judge(answer)
    }

    #[test]
    fn a_routers_answer_is_billed_and_ruled_on() {
        use Fault::{
            ProviderError as Error, ProviderIdentity, ProviderPlugin, ProviderResponse, ProviderUsage, UnexpectedField,
        };
        use Trouble::{Other, Transient, Untrusted};
        let with = |name, value| response(&[(name, value)]);
        let ran = |stage| with("openrouter_metadata", json!({"pipeline": [stage]}));
        let blank = [
            ("choices", json!([{"finish_reason": null, "message": {"content": ""}}])),
            ("usage", json!({"prompt_tokens": 0, "completion_tokens": 0, "cost": 0})),
        ];
        let envelope = r#"{"error": {"code": 503}}"#;
        let cases = [
            (response(&[]), Some(0.5), None),
            (with("model", json!("other")), Some(0.5), Some((ProviderIdentity, Untrusted))),
            (with("provider", json!("Other")), Some(0.5), Some((ProviderIdentity, Untrusted))),
            (with("surprise", json!(true)), Some(0.5), Some((UnexpectedField, Untrusted))),
            (ran(json!({"type": "plugin", "name": "web-search"})), Some(0.5), Some((ProviderPlugin, Untrusted))),
            (ran(json!({"type": "guardrail", "name": "content-filter"})), Some(0.5), Some((ProviderPlugin, Untrusted))),
            (ran(json!({"type": "guardrail", "name": "moderation", "data": {"flagged": false}})), Some(0.5), None),
            (with("error", json!({"code": 502})), Some(0.5), Some((Error, Transient))),
            (with("choices", json!([])), Some(0.5), Some((ProviderResponse, Transient))),
            (with("choices", json!([{"message": {}}, {"message": {}}])), Some(0.5), Some((ProviderResponse, Other))),
            (with("usage", json!({"prompt_tokens": 1, "completion_tokens": 1})), None, Some((ProviderUsage, Other))),
            (response(&blank), Some(0.0), Some((ProviderResponse, Transient))),
            (http(200, envelope), Some(0.0), Some((Error, Transient))),
            (http(503, envelope), Some(0.0), Some((Error, Transient))),
            (http(503, "<html>"), None, Some((Error, Transient))),
            (http(429, "<html>"), Some(0.0), Some((Error, Transient))),
            (http(200, " \n"), None, Some((ProviderResponse, Transient))),
            (http(307, ""), None, Some((ProviderResponse, Other))),
            (Answer::Unreachable { why: "refused".into() }, Some(0.0), Some((Fault::TransportFailure, Transient))),
            (Answer::Oversized { outline: json!({}) }, None, Some((Fault::ResponseLimit, Other))),
        ];
        for (answer, cost, expected) in cases {
            let Judgement { bill, ruling } = judge(&Route::priced("openrouter"), &OnceLock::new(), &answer);
            let failure = ruling.err().map(|failure| (failure.fault, failure.trouble));
            assert_eq!((bill.cost, failure), (cost.and_then(usd), expected), "{}", json!(answer));
        }
    }

    #[test]
    fn an_own_keys_cost_is_computed_and_its_first_model_name_is_pinned() {
        let (route, model) = (Route::priced("openai"), OnceLock::new());
        let from = |name: &str| judge(&route, &model, &response(&[("model", json!(name)), ("timings", json!(1))]));
        let first = from("m-2027");
        assert_eq!((first.ruling.is_ok(), first.bill.cost, first.bill.is_computed), (true, usd(0.0003), true));
        assert!(from("m-2027").ruling.is_ok());
        assert_eq!(from("m").ruling.err().unwrap().fault, Fault::ProviderIdentity);
    }

    #[test]
    fn a_route_without_prices_has_no_cost_and_a_free_one_has_no_unknown_cost() {
        let cut = Answer::Broken { fault: Fault::TransportFailure, why: "cut".into() };
        let cost = |keys, answer| judge(&Route::with(keys), &OnceLock::new(), answer).bill.cost;
        let sound = response(&[]);
        assert_eq!(cost("kind = 'openai'", &sound), None);
        assert_eq!(cost("kind = 'openai'\nmax_prompt_price = 0\nmax_completion_price = 0", &cut), Some(Decimal::ZERO));
    }

    #[test]
    fn only_what_the_model_can_have_caused_is_scored() {
        // For an unbound first call, an unbound later one, and a bound one.
        let cases = [
            (Trouble::Overflow, [false, true, true]),
            (Trouble::Filter, [false, true, false]),
            (Trouble::LongReply, [true, true, false]),
            (Trouble::BadToolCall, [true, true, true]),
            (Trouble::TokenCap, [true, true, true]),
            (Trouble::Routing, [false, false, false]),
            (Trouble::Transient, [false, false, false]),
        ];
        for (trouble, expected) in cases {
            let failure = Failure::new(trouble, Fault::ProviderError, "");
            let is_scored =
                |(has_answered, forgives)| matches!(failure.stop(Standing { has_answered, forgives }), Stop::Model(_));
            assert_eq!([(false, true), (true, true), (true, false)].map(is_scored), expected, "{trouble:?}");
        }
    }
}

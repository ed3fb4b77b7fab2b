//! What a provider's error means: by its type first, then by its wording, then by its status.

use serde_json::Value;

use super::api::is_listed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// The same call may work later.
    Transient,
    /// The prompt does not fit the model's context.
    Overflow,
    /// A content filter stopped the call, or the model refused.
    Filter,
    /// The server could not make a tool call of the model's output.
    BadToolCall,
    /// The model ran into the token cap.
    TokenCap,
    /// The model wrote more than `max_response_bytes`.
    LongReply,
    /// The provider refuses something that the request holds.
    BadRequest,
    /// No endpoint serves the route.
    Routing,
    BadKey,
    NoCredit,
    /// The call was billed, and the guard cannot vouch for who answered it.
    Untrusted,
    Other,
}

struct Row {
    trouble: Trouble,
    /// Types and codes. Those that cover several troubles, such as `invalid_request`, are left to the wording.
    types: &'static str,
    /// In lower case.
    phrases: &'static [&'static str],
}

/// The first row that matches decides.
const TABLE: [Row; 11] = [
    // These two come with the type or the status of another trouble.
    Row { trouble: Trouble::Transient, types: "in_flight_budget_exhausted", phrases: &["in_flight_budget_exhausted"] },
    Row {
        trouble: Trouble::NoCredit,
        types: "insufficient_quota payment_required billing_error billing_hard_limit_reached token_limit_exceeded",
        phrases: &["credit balance is too low", "key limit exceeded", "reached your specified api usage limits"],
    },
    Row { trouble: Trouble::BadKey, types: "authentication authentication_error invalid_api_key", phrases: &[] },
    Row {
        trouble: Trouble::Overflow,
        types: "context_length_exceeded exceed_context_size_error string_too_long",
        phrases: &[
            "maximum context length",
            "context size",
            "context window",
            "exceed context limit",
            "prompt is too long",
            "prompt too long",
            "input is too long",
            "input tokens exceed",
            "input token count",
            "exceeded model token limit",
            "longer than the context length",
            "longer than the model's context length",
            "exceeds the maximum allowed length",
        ],
    },
    Row {
        trouble: Trouble::Filter,
        types: "refusal content_policy_violation content_filter image_content_policy_violation cyber_policy bio_policy",
        phrases: &[
            "content filter",
            "content management policy",
            "content policy",
            "requires moderation",
            "was flagged",
            "request blocked",
        ],
    },
    Row {
        trouble: Trouble::BadToolCall,
        types: "tool_use_failed",
        phrases: &[
            "failed to parse input at pos",
            "does not match the expected peg-native format",
            "error parsing tool call",
        ],
    },
    Row { trouble: Trouble::TokenCap, types: "max_tokens_exceeded", phrases: &[] },
    Row {
        trouble: Trouble::Transient,
        types: "rate_limit_exceeded rate_limit_error provider_overloaded overloaded_error provider_unavailable \
            timeout timeout_error server",
        phrases: &[],
    },
    // llama.cpp gives these a 500, though no later attempt can work.
    Row { trouble: Trouble::Other, types: "", phrases: &["requires --jinja", "provide the mmproj"] },
    // A 404 too, when the request asks for what the endpoint lacks.
    Row { trouble: Trouble::BadRequest, types: "", phrases: &["found that support", "found that can handle"] },
    Row {
        trouble: Trouble::Routing,
        types: "model_not_found wrong_endpoint no_endpoints model_deprecated model_unavailable_upstream \
            region_restricted privacy_restricted free_variant_ended",
        phrases: &[
            "no endpoints",
            "no allowed provider",
            "no provider",
            "provider.only",
            "provider.ignore",
            "provider preferences",
            "provider routing",
            "data policy",
            "not a valid model",
            "invalid model",
            "model identifier is invalid",
            "without the thinking blocks",
        ],
    },
];

/// An error of any of the three APIs. Every member of one is optional.
#[derive(Debug, Default)]
pub struct ProviderError {
    /// All that it gives as a type or a code, the most exact first.
    types: Vec<String>,
    /// An error inside HTTP 200 has its own status.
    status: Option<u16>,
    pub message: String,
}

impl ProviderError {
    /// Reads the `error` of a response or of a choice.
    pub fn read(holder: &Value) -> Option<Self> {
        // SGLang and older vLLM have no member for it.
        let error = if holder["object"] == "error" { holder } else { &holder["error"] };
        if error.is_null() {
            return None;
        }
        let metadata = &error["metadata"];
        let types = [
            &metadata["reason"],
            &error["availability"]["code"],
            &metadata["availability"]["code"],
            &metadata["error_type"],
            &error["error_type"],
            &holder["error_type"],
            &error["code"],
            &error["type"],
        ];
        let mut message = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned);
        if let Some(upstream) = metadata["raw"].as_str() {
            message = format!("{message} ({upstream})");
        }
        Some(Self {
            types: types.into_iter().filter_map(Value::as_str).filter(|it| !it.is_empty()).map(str::to_owned).collect(),
            status: error["code"].as_u64().and_then(|code| code.try_into().ok()),
            message: message.chars().take(1000).collect(),
        })
    }

    /// A body that is no error of an API, such as a proxy's page.
    pub fn from_text(text: &str) -> Self {
        Self { message: text.trim().chars().take(300).collect(), ..Self::default() }
    }

    pub fn trouble(&self, http_status: u16) -> Trouble {
        let status = if http_status == 200 { self.status.unwrap_or(500) } else { http_status };
        self.by_type().or_else(|| self.by_wording(status)).unwrap_or_else(|| Self::by_status(status))
    }

    fn by_type(&self) -> Option<Trouble> {
        let row_of = |name: &String| TABLE.iter().find(|row| is_listed(row.types, name));
        self.types.iter().find_map(row_of).map(|row| row.trouble)
    }

    fn by_wording(&self, status: u16) -> Option<Trouble> {
        // A rate limit speaks of tokens too, and an outage of providers.
        let can_be = |trouble| match status {
            401 | 408 | 429 | 503 => false,
            500.. => !matches!(trouble, Trouble::Routing | Trouble::BadRequest),
            _ => true,
        };
        let message = self.message.to_lowercase();
        let is_worded = |row: &&Row| row.phrases.iter().any(|phrase| message.contains(phrase));
        TABLE.iter().filter(is_worded).map(|row| row.trouble).find(|trouble| can_be(*trouble))
    }

    fn by_status(status: u16) -> Trouble {
        match status {
            400 | 413 | 422 => Trouble::BadRequest,
            401 => Trouble::BadKey,
            402 => Trouble::NoCredit,
            404 => Trouble::Routing,
            408 | 429 | 500.. => Trouble::Transient,
            _ => Trouble::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Trouble::*;
    use super::*;

    fn trouble(status: u16, body: &Value) -> Trouble {
        ProviderError::read(body).unwrap().trouble(status)
    }

    #[test]
    fn a_type_decides_wherever_its_api_puts_it() {
        let cases = [
            ("context_length_exceeded", 400, Overflow),
            ("refusal", 400, Filter),
            ("content_policy_violation", 403, Filter),
            ("rate_limit_exceeded", 200, Transient),
            ("provider_overloaded", 400, Transient),
            ("insufficient_quota", 429, NoCredit),
            ("authentication_error", 400, BadKey),
            ("model_not_found", 400, Routing),
            ("tool_use_failed", 400, BadToolCall),
        ];
        let message = "The context window was flagged.";
        for (name, status, expected) in cases {
            let bodies = [
                json!({"error": {"message": message, "code": 400, "metadata": {"error_type": name}}}),
                json!({"error": {"message": message, "type": "invalid_request_error", "error_type": name}}),
                json!({"error": {"message": message, "code": "server_error"}, "error_type": name}),
                json!({"error": {"message": message, "type": "invalid_request_error", "code": name}}),
                json!({"error": {"message": message, "type": name}}),
            ];
            for body in bodies {
                assert_eq!(trouble(status, &body), expected, "{body}");
            }
        }
    }

    #[test]
    fn without_a_type_the_wording_decides_and_then_the_status() {
        let cases = [
            (400, "input length and `max_tokens` exceed context limit: 9 + 9 > 10", Overflow),
            (400, "Input tokens exceed the configured limit", Overflow),
            (400, "prompt too long; exceeded max context length", Overflow),
            (500, "the input is longer than the context length", Overflow),
            (400, "The input (9 tokens) is longer than the model's context length", Overflow),
            (400, "Input length exceeds the maximum allowed length", Overflow),
            (429, "Your input token count is over the limit for this minute", Transient),
            (500, "The output does not match the expected peg-native format", BadToolCall),
            (500, "error parsing tool call: raw='{'", BadToolCall),
            (500, "Failed to parse input at pos 22: ?", BadToolCall),
            (500, "Compute error.", Transient),
            (500, "tools param requires --jinja flag", Other),
            (403, "This model requires moderation, and your input was flagged", Filter),
            (400, "Output blocked by content filtering policy", Filter),
            (400, "Your credit balance is too low", NoCredit),
            (400, "No allowed providers are available for the selected model", Routing),
            (502, "No provider gave a valid response", Transient),
            (404, "No endpoints found that support image input", BadRequest),
            (404, "Gone", Routing),
            (400, "tools.0: bad schema", BadRequest),
            (401, "", BadKey),
            (402, "", NoCredit),
            (403, "Region not supported", Other),
            (529, "", Transient),
            (200, "", Transient),
        ];
        for (status, message, expected) in cases {
            let bodies = [
                json!({"error": {"message": message, "type": "invalid_request_error"}}),
                json!({"error": {"message": "Provider returned error", "metadata": {"raw": message}}}),
                json!({"error": message}),
                json!({"object": "error", "message": message}),
            ];
            for body in bodies {
                assert_eq!(trouble(status, &body), expected, "{body}");
            }
        }
    }

    #[test]
    fn too_many_calls_in_flight_is_no_lack_of_credit() {
        let metadata = json!({"error_type": "payment_required", "reason": "in_flight_budget_exhausted"});
        assert_eq!(trouble(402, &json!({"error": {"code": 402, "metadata": metadata}})), Transient);
    }
}

//! Turns one input line into a request, a cancel or a rejection.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::rejection::Refused;
use super::rejection::RejectionCause::{InvalidJson, InvalidRequest};
use super::request::{Request, TrialRequest};
use super::strict::Object;

pub const MAX_LINE_BYTES: usize = 256 << 20;

pub enum Line {
    Request(Box<Request>),
    Cancel(String),
    Refused(Refused),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cancel {
    cancel: String,
}

pub fn without_bom(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)
}

pub fn parse_line(bytes: &[u8]) -> Line {
    let text = match str::from_utf8(bytes) {
        Ok(text) => text,
        Err(error) => {
            let rejection = InvalidJson.because(format!("the line is not UTF-8 ({error}); save the input as UTF-8"));
            return Line::Refused(Refused { cell_id: None, rejection });
        }
    };
    if let Ok(Object(Cancel { cancel })) = serde_json::from_str(text) {
        return Line::Cancel(cancel);
    }
    match serde_json::from_str::<Object<TrialRequest>>(text) {
        Ok(Object(request)) => {
            let cell_id = Some(request.cell_id.to_string());
            match request.validate() {
                Ok(request) => Line::Request(Box::new(request)),
                Err(rejection) => Line::Refused(Refused { cell_id, rejection }),
            }
        }
        Err(error) => Line::Refused(explain(text, error)),
    }
}

/// Reads a bad line again, more slowly, to learn its cell and which field is at fault.
fn explain(text: &str, error: serde_json::Error) -> Refused {
    #[derive(Deserialize)]
    struct Named {
        cell_id: String,
    }
    let cell_id = serde_json::from_str::<Object<Named>>(text).ok().map(|named| named.0.cell_id);
    let syntax_error = match serde_json::from_str::<&RawValue>(text) {
        Ok(_) if error.is_data() => None,
        Ok(_) => Some(error.to_string()),
        Err(error) => Some(error.to_string()),
    };
    let rejection = match syntax_error {
        Some(error) => InvalidJson.because(format!(
            "{error}; each request must be one JSON object on one line (`jq -c .` joins pretty-printed input)"
        )),
        None => {
            let mut reader = serde_json::Deserializer::from_str(text);
            let located = serde_path_to_error::deserialize::<_, Object<TrialRequest>>(&mut reader).err();
            InvalidRequest.because(located.map_or(error.to_string(), |located| located.to_string()))
        }
    };
    let detail = rejection.detail.replace(" at line 1 column ", " at column ");
    Refused { cell_id: cell_id.filter(|cell| cell.len() <= 4096), rejection: rejection.cause.because(detail) }
}

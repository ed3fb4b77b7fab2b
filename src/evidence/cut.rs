//! Cuts evidence to fit, and says so where it did.

use std::io;

use serde_json::Value;

use crate::contract::cut_mark;
use crate::frames::cut::ends;

/// What to give up of a JSON document, by top-level key.
pub enum Cut {
    /// Shorten its long strings.
    Text(&'static str),
    /// Drop items from its end, down to this many.
    Items(&'static str, usize),
}

/// Makes the cuts in order, and no more of them than needed. `note_key` then says what was cut.
pub fn json_to_fit(mut document: Value, max_bytes: usize, note_key: &str, cuts: &[Cut]) -> String {
    let text = document.to_string();
    if text.len() <= max_bytes {
        return text;
    }
    let mut size = text.len() + 300;
    drop(text);
    let mut notes = Vec::new();
    for cut in cuts {
        if size <= max_bytes {
            break;
        }
        match *cut {
            Cut::Text(key) => {
                let rest = size - length(&document[key]);
                for keep in [1 << 18, 1 << 15, 1 << 13, 1 << 11, 1 << 9, 1 << 7] {
                    if size > max_bytes && shorten_strings(&mut document[key], keep) {
                        size = rest + length(&document[key]);
                    }
                }
                notes.push(format!("long text in `{key}` is shortened"));
            }
            Cut::Items(key, least) => {
                let Some(items) = document[key].as_array_mut() else { continue };
                let before = items.len();
                while size > max_bytes && items.len() > least {
                    size -= items.pop().map_or(0, |item| length(&item));
                }
                notes.push(format!("the last {} of `{key}` are dropped", before - items.len()));
            }
        }
    }
    document[note_key] = format!("pier-bridge cut this to fit the artifact limits: {}", notes.join("; ")).into();
    document.to_string()
}

/// Whether any string was shortened.
fn shorten_strings(value: &mut Value, keep: usize) -> bool {
    match value {
        Value::String(text) if text.len() > keep => {
            *text = text_to_fit(text, keep);
            true
        }
        Value::Array(items) => items.iter_mut().fold(false, |any, item| shorten_strings(item, keep) | any),
        Value::Object(map) => map.values_mut().fold(false, |any, item| shorten_strings(item, keep) | any),
        _ => false,
    }
}

/// Keeps both ends. `max_bytes` has to leave room for the mark.
pub fn text_to_fit(text: &str, max_bytes: usize) -> String {
    let half = max_bytes.saturating_sub(MARK_BYTES) / 2;
    let (head, tail) = ends(text, text, half);
    let dropped = text.len().saturating_sub(head.len() + tail.len());
    [head, &cut_mark(dropped as u64), tail].concat()
}

pub const MARK_BYTES: usize = 48;

fn length(value: &Value) -> usize {
    struct Counter(usize);
    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).map_or(0, |()| counter.0)
}

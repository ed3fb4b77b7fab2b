//! An API key, and keeping it out of everything but its own header.

use reqwest::header::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

/// A shorter key is a local server's placeholder, and could be any word of a file.
const MIN_SECRET_BYTES: usize = 16;

pub struct Key(SecretString);

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("{0} is not set; export the route's API key there, or use --replay")]
    Unset(String),
    #[error("{0} holds a space or a character that no API key has")]
    Malformed(String),
}

impl Key {
    pub fn from_env(variable: &str) -> Result<Self, KeyError> {
        let value = std::env::var(variable).unwrap_or_default();
        // A key that was read from a file often ends in a newline.
        match value.trim() {
            "" => Err(KeyError::Unset(variable.into())),
            key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Self(key.into())),
            _ => Err(KeyError::Malformed(variable.into())),
        }
    }

    pub fn header(&self, prefix: &str) -> HeaderValue {
        let text = format!("{prefix}{}", self.0.expose_secret());
        let mut value = HeaderValue::from_str(&text).expect("a key is printable ASCII");
        value.set_sensitive(true);
        value
    }

    pub fn is_in(&self, bytes: &[u8]) -> bool {
        self.is_secret() && memchr::memmem::find(bytes, self.0.expose_secret().as_bytes()).is_some()
    }

    /// A provider can echo the key.
    pub fn redact(&self, text: String) -> String {
        if self.is_secret() { self.redact_error(text) } else { text }
    }

    /// Nothing depends on an error's text, so even a placeholder goes.
    pub fn redact_error(&self, text: String) -> String {
        let key = self.0.expose_secret();
        text.replace(key, "[key]").replace(&key.replace('/', "\\/"), "[key]")
    }

    fn is_secret(&self) -> bool {
        self.0.expose_secret().len() >= MIN_SECRET_BYTES
    }
}

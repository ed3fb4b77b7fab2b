//! What a path in a tree holds, and how a request writes that.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Linux's `PATH_MAX`, less the NUL.
const MAX_TARGET_BYTES: usize = 4095;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub mode: Mode,
    /// For a symlink, its target.
    pub content: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    File,
    Executable,
    Symlink,
    /// As a submodule that is not checked out leaves one. No patch or tree digest shows it.
    EmptyDirectory,
}

impl Mode {
    /// The mode of a file whose mode is not stated.
    pub fn implied_by(content: &[u8]) -> Self {
        if content.starts_with(b"#!") { Self::Executable } else { Self::File }
    }

    /// As git spells it.
    pub fn octal(self) -> &'static str {
        match self {
            Self::File => "100644",
            Self::Executable => "100755",
            Self::Symlink => "120000",
            Self::EmptyDirectory => "040000",
        }
    }
}

impl Entry {
    /// A file that is executable exactly if it starts with `#!`.
    pub fn plain(content: impl Into<Bytes>) -> Self {
        let content = content.into();
        Self { mode: Mode::implied_by(&content), content }
    }

    pub fn is_plain(&self) -> bool {
        self.mode == Mode::implied_by(&self.content)
    }

    pub fn is_symlink(&self) -> bool {
        self.mode == Mode::Symlink
    }

    /// The content of a regular file, unless it is binary.
    pub fn text(&self) -> Option<&str> {
        match self.mode {
            Mode::File | Mode::Executable => as_text(&self.content),
            Mode::Symlink | Mode::EmptyDirectory => None,
        }
    }
}

/// The content as text, unless it is binary.
pub fn as_text(content: &[u8]) -> Option<&str> {
    str::from_utf8(content).ok().filter(|_| memchr::memchr(0, content).is_none())
}

/// An entry as it was written, before it is checked.
pub enum WireEntry {
    Text(String),
    Object(Box<EntryObject>),
}

/// Has exactly one of `text`, `base64`, `symlink` and `directory`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EntryObject {
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// Goes with `text` or `base64`. By default, whether the content starts with `#!`.
    #[serde(skip_serializing_if = "Option::is_none")]
    executable: Option<bool>,
    /// The link's target.
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink: Option<String>,
    /// True, for an empty directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    directory: Option<bool>,
}

/// Each message completes the sentence "the path ...".
#[derive(Debug, thiserror::Error)]
pub enum EntryError {
    #[error("has invalid base64: {0}")]
    Base64(#[from] base64::DecodeError),
    #[error("is a symlink whose target is empty, has a NUL or is longer than 4,095 bytes")]
    Target,
    #[error(
        "must have exactly one of `text`, `base64`, `symlink` and `\"directory\": true`, and `executable` only with \
         the first two"
    )]
    Members,
}

impl TryFrom<WireEntry> for Entry {
    type Error = EntryError;

    fn try_from(wire: WireEntry) -> Result<Self, EntryError> {
        let object = match wire {
            WireEntry::Text(text) => return Ok(Self::plain(text)),
            WireEntry::Object(object) => *object,
        };
        let content = match (object.text, object.base64, object.symlink, object.directory) {
            (Some(text), None, None, None) => text.into_bytes(),
            (None, Some(base64), None, None) => BASE64_STANDARD.decode(base64)?,
            _ if object.executable.is_some() => return Err(EntryError::Members),
            (None, None, Some(target), None) => return symlink(target),
            (None, None, None, Some(true)) => return Ok(Self { mode: Mode::EmptyDirectory, content: Bytes::new() }),
            _ => return Err(EntryError::Members),
        };
        let mode = match object.executable {
            Some(true) => Mode::Executable,
            Some(false) => Mode::File,
            None => Mode::implied_by(&content),
        };
        Ok(Self { mode, content: content.into() })
    }
}

fn symlink(target: String) -> Result<Entry, EntryError> {
    if target.is_empty() || target.len() > MAX_TARGET_BYTES || target.contains('\0') {
        return Err(EntryError::Target);
    }
    Ok(Entry { mode: Mode::Symlink, content: target.into() })
}

/// Writes the shortest form that means this entry.
impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = EntryObject::default();
        match (self.mode, self.text()) {
            (_, Some(text)) if self.is_plain() => return serializer.serialize_str(text),
            (_, Some(text)) => object.text = Some(text.to_owned()),
            (Mode::File | Mode::Executable, None) => object.base64 = Some(BASE64_STANDARD.encode(&self.content)),
            (Mode::Symlink, None) => object.symlink = Some(String::from_utf8_lossy(&self.content).into()),
            (Mode::EmptyDirectory, None) => object.directory = Some(true),
        }
        if matches!(self.mode, Mode::File | Mode::Executable) && !self.is_plain() {
            object.executable = Some(self.mode == Mode::Executable);
        }
        object.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for WireEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrObject;
        impl<'de> Visitor<'de> for TextOrObject {
            type Value = WireEntry;
            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str(r#"a string, or an object such as {"base64": "..."}"#)
            }
            fn visit_str<E: Error>(self, text: &str) -> Result<WireEntry, E> {
                Ok(WireEntry::Text(text.to_owned()))
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<WireEntry, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(map)).map(WireEntry::Object)
            }
        }
        deserializer.deserialize_any(TextOrObject)
    }
}

impl JsonSchema for WireEntry {
    fn schema_name() -> Cow<'static, str> {
        // The name that the published schema has.
        "Content".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [{"type": "string"}, EntryObject::json_schema(generator)]})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str) -> Result<Entry, EntryError> {
        serde_json::from_str::<WireEntry>(json).unwrap().try_into()
    }

    #[test]
    fn each_form_is_read_and_written_back() {
        let cases: [(&str, Mode, &[u8]); 8] = [
            (r#""a""#, Mode::File, b"a"),
            (r##""#!a""##, Mode::Executable, b"#!a"),
            (r#"{"base64":"/w=="}"#, Mode::File, b"\xff"),
            (r#"{"base64":"/w==","executable":true}"#, Mode::Executable, b"\xff"),
            (r#"{"text":"a","executable":true}"#, Mode::Executable, b"a"),
            (r##"{"text":"#!a","executable":false}"##, Mode::File, b"#!a"),
            (r#"{"symlink":"../a"}"#, Mode::Symlink, b"../a"),
            (r#"{"directory":true}"#, Mode::EmptyDirectory, b""),
        ];
        for (json, mode, content) in cases {
            let entry = read(json).unwrap();
            assert_eq!(entry, Entry { mode, content: content.into() });
            assert_eq!(serde_json::to_string(&entry).unwrap(), json);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let cases = [
            ("{}", "exactly one"),
            (r#"{"text":"a","base64":""}"#, "exactly one"),
            (r#"{"symlink":"a","executable":true}"#, "exactly one"),
            (r#"{"directory":false}"#, "exactly one"),
            (r#"{"base64":"!"}"#, "invalid base64"),
            (r#"{"symlink":""}"#, "target"),
            (r#"{"symlink":"a\u0000"}"#, "target"),
        ];
        for (json, words) in cases {
            assert!(read(json).unwrap_err().to_string().contains(words), "{json}");
        }
    }
}

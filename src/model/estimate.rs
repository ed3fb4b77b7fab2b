//! An upper bound on a request's prompt tokens.
//!
//! A byte is at most one token, which is about four times too many. But a conversation repeats itself, and the
//! provider has already counted what an earlier request held.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hasher, RandomState};
use std::sync::LazyLock;

use crate::evidence::Tokens;

/// For what a provider adds to a prompt, such as its instructions on tools.
const HIDDEN_TOKENS: u64 = 1024;
/// An inline image is billed by its size in pixels, however few bytes it has.
const IMAGE_TOKENS: u64 = 5000;
/// Subagents each have a conversation of their own.
const REMEMBERED_REQUESTS: usize = 16;

/// Stands for a part of a request that may come again: a message, or the tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PromptPart {
    hash: u64,
    bytes: usize,
    images: usize,
}

impl PromptPart {
    pub fn of(json: &[u8]) -> Self {
        // Keyed, so that an agent cannot pass one message off as another.
        static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let mut hasher = KEYS.build_hasher();
        hasher.write(json);
        let count = |mark: &str| memchr::memmem::find_iter(json, mark).count();
        Self { hash: hasher.finish(), bytes: json.len(), images: count("\"data:image/") + count("\"media_type\":") }
    }
}

/// A request, as far as its tokens go.
#[derive(Default)]
pub struct Size {
    pub bytes: usize,
    pub parts: Vec<PromptPart>,
}

impl Size {
    /// The bound when nothing of it has been counted.
    pub fn most_tokens(&self) -> u64 {
        let images: usize = self.parts.iter().map(|part| part.images).sum();
        self.bytes as u64 + images as u64 * IMAGE_TOKENS + HIDDEN_TOKENS
    }
}

#[derive(Default)]
pub struct Estimator {
    /// The latest first.
    counted: VecDeque<Counted>,
}

struct Counted {
    parts: HashMap<PromptPart, u32>,
    tokens: u64,
}

impl Estimator {
    pub fn most_tokens(&self, request: &Size) -> u64 {
        let bounds = self.counted.iter().map(|counted| counted.most_tokens(request));
        bounds.fold(request.most_tokens(), u64::min)
    }

    pub fn learn(&mut self, request: &Size, tokens: Tokens) {
        let (Some(prompt @ 1..), Some(completion)) = (tokens.prompt_tokens, tokens.completion_tokens) else { return };
        let mut parts = HashMap::with_capacity(request.parts.len());
        for part in &request.parts {
            *parts.entry(*part).or_default() += 1;
        }
        // A conversation that has only grown needs no older count.
        self.counted.retain(|older| !older.parts.keys().all(|part| parts.contains_key(part)));
        self.counted.truncate(REMEMBERED_REQUESTS - 1);
        // The reply can come back with its reasoning sealed, in fewer bytes than it has tokens.
        self.counted.push_front(Counted { parts, tokens: prompt.saturating_add(completion) });
    }
}

impl Counted {
    /// What has been left out since can only make the prompt shorter.
    fn most_tokens(&self, request: &Size) -> u64 {
        let mut unmatched = self.parts.clone();
        let mut new = Size { bytes: request.bytes, parts: Vec::new() };
        for part in &request.parts {
            match unmatched.get_mut(part) {
                Some(count @ 1..) => {
                    *count -= 1;
                    new.bytes = new.bytes.saturating_sub(part.bytes);
                }
                _ => new.parts.push(*part),
            }
        }
        self.tokens.saturating_add(new.most_tokens())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a message of 10,000 bytes.
    fn request(messages: &str) -> Size {
        let parts = messages.bytes().map(|letter| PromptPart::of(&[letter; 10_000])).collect();
        Size { bytes: messages.len() * 10_000, parts }
    }

    #[test]
    fn only_what_is_new_counts_by_its_bytes() {
        let mut estimator = Estimator::default();
        let counted =
            |prompt| Tokens { prompt_tokens: Some(prompt), completion_tokens: Some(100), cached_tokens: None };
        estimator.learn(&request("abcd"), counted(8_000));
        estimator.learn(&request("xy"), counted(4_000));
        estimator.learn(&request("pq"), counted(0));
        let cases = [
            ("abcd", 8_100),
            ("abcde", 18_100),
            ("ade", 18_100),
            ("abcdd", 18_100),
            ("xyz", 14_100),
            ("pq", 20_000),
            ("m", 10_000),
        ];
        for (messages, tokens) in cases {
            assert_eq!(estimator.most_tokens(&request(messages)), tokens + HIDDEN_TOKENS, "{messages}");
        }
    }

    #[test]
    fn a_small_image_can_have_many_tokens() {
        let image = br#"{"image_url":"data:image/png;base64,AAAA"}"#;
        assert!(Size { bytes: image.len(), parts: vec![PromptPart::of(image)] }.most_tokens() > IMAGE_TOKENS);
    }
}

//! Keeps the two ends of what is too long to keep whole.

use bytes::{Buf, BytesMut};
use serde::{Deserialize, Serialize};

/// The start of `head` and the end of `tail`, in whole characters and at most `each` bytes each.
pub fn ends<'a>(head: &'a str, tail: &'a str, each: usize) -> (&'a str, &'a str) {
    let head_end = head.floor_char_boundary(each);
    let tail_start = tail.ceil_char_boundary(tail.len().saturating_sub(each));
    (&head[..head_end], &tail[tail_start..])
}

/// The two ends of a stream of any length.
#[derive(Default, Serialize, Deserialize)]
pub struct Excerpt {
    pub head: BytesMut,
    pub tail: BytesMut,
    pub total: u64,
}

impl Excerpt {
    pub fn push(&mut self, bytes: &[u8], keep: usize) {
        self.total += bytes.len() as u64;
        let (head, tail) = bytes.split_at(keep.saturating_sub(self.head.len()).min(bytes.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        self.tail.advance(self.tail.len().saturating_sub(keep));
    }

    pub fn dropped(&self) -> u64 {
        self.total.saturating_sub((self.head.len() + self.tail.len()) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_are_whole_characters() {
        let cases =
            [("abcdef", 2, ("ab", "ef")), ("éaé", 1, ("", "")), ("éaé", 2, ("é", "é")), ("ab", 9, ("ab", "ab"))];
        for (text, each, expected) in cases {
            assert_eq!(ends(text, text, each), expected);
        }
    }

    #[test]
    fn an_excerpt_does_not_depend_on_how_the_stream_was_split() {
        for piece_bytes in 1..=10 {
            let mut excerpt = Excerpt::default();
            for piece in b"0123456789".chunks(piece_bytes) {
                excerpt.push(piece, 3);
            }
            assert_eq!((&excerpt.head[..], &excerpt.tail[..], excerpt.dropped()), (&b"012"[..], &b"789"[..], 4));
        }
    }
}

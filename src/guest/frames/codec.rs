//! Turns messages into frames, and a stream of bytes back into messages.

use bytes::{Buf, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_FRAME_BYTES: usize = 96 << 20;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("frames hold only plain data");
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

#[derive(Default)]
pub struct Decoder(BytesMut);

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The next message, once all of it has arrived.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>, String> {
        let Some((length, rest)) = self.0.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(format!("a frame of {length} bytes is over the limit"));
        }
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(frame).map_err(|error| format!("a frame is malformed: {error}"))?;
        self.0.advance(4 + length);
        if self.0.is_empty() {
            // Gives back the room that a large frame took.
            self.0 = BytesMut::new();
        }
        Ok(Some(message))
    }
}

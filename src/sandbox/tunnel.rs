//! Turns the guest's tunnel frames back into connections.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;

use crate::clock::Clock;
use crate::frames::{CALL_BEGINS_AFTER, MAX_CONNECTIONS, ToGuest, encode};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Tunnel {
    clock: Arc<Clock>,
    outbox: mpsc::Sender<Vec<u8>>,
    /// Where new connections go, and how much each may send.
    listener: Option<(mpsc::Sender<DuplexStream>, usize)>,
    /// Each connection's queue, and how much more it may send.
    open: HashMap<u32, (mpsc::UnboundedSender<Bytes>, usize)>,
}

impl Tunnel {
    pub fn new(outbox: mpsc::Sender<Vec<u8>>, clock: Arc<Clock>) -> Self {
        Self { clock, outbox, listener: None, open: HashMap::new() }
    }

    pub fn listen(&mut self, max_bytes: usize) -> mpsc::Receiver<DuplexStream> {
        let (sender, receiver) = mpsc::channel(MAX_CONNECTIONS);
        self.listener = Some((sender, max_bytes));
        receiver
    }

    pub fn open(&mut self, id: u32) {
        self.open.retain(|_, (queue, _)| !queue.is_closed());
        let Some((listener, max_bytes)) = self.listener.as_ref().filter(|_| self.open.len() < 2 * MAX_CONNECTIONS)
        else {
            let _ = self.outbox.try_send(encode(&ToGuest::Tunnel(id, None)));
            return;
        };
        let (ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
        let (queue, queued) = mpsc::unbounded_channel();
        // If nobody listens any more, the dropped end closes the connection.
        let _ = listener.try_send(theirs);
        self.open.insert(id, (queue, *max_bytes));
        tokio::spawn(carry(id, ours, queued, self.outbox.clone(), self.clock.clone()));
    }

    pub fn deliver(&mut self, id: u32, bytes: Option<Bytes>) {
        match (self.open.get_mut(&id), bytes) {
            (Some((queue, allowance)), Some(bytes)) if *allowance > 0 => {
                *allowance = allowance.saturating_sub(bytes.len());
                let _ = queue.send(bytes);
            }
            _ => drop(self.open.remove(&id)),
        }
    }
}

async fn carry(
    id: u32,
    stream: DuplexStream,
    mut queued: mpsc::UnboundedReceiver<Bytes>,
    outbox: mpsc::Sender<Vec<u8>>,
    clock: Arc<Clock>,
) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let inward = async {
        while let Some(bytes) = queued.recv().await {
            let _ = writer.write_all(&bytes).await;
        }
        let _ = writer.shutdown().await;
        std::future::pending().await
    };
    let outward = async {
        loop {
            let mut piece = BytesMut::with_capacity(BUFFER_BYTES / 4);
            let piece = reader.read_buf(&mut piece).await.is_ok_and(|count| count > 0).then(|| piece.freeze());
            let ended = piece.is_none();
            if outbox.send(encode(&ToGuest::Tunnel(id, piece))).await.is_err() || ended {
                break;
            }
        }
    };
    let keep_time = async {
        tokio::time::sleep(CALL_BEGINS_AFTER).await;
        let _call = clock.take_back_for_call();
        std::future::pending().await
    };
    tokio::select! {
        () = keep_time => {}
        () = inward => {}
        () = outward => {}
    }
}

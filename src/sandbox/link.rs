//! The bridge's end of the attach stream. What the guest sends is not trusted: everything kept is bounded.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bollard::container::{AttachContainerResults, LogOutput};
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::sync::{SetOnce, mpsc, oneshot};

use super::client::Client;
use super::logs::Logs;
use super::loss::{Loss, OrRefusal};
use super::tunnel::Tunnel;
use crate::clock::Clock;
use crate::contract::Limits;
use crate::frames::{Ask, Decoder, FromGuest, OomKills, Question, TimeReport, ToGuest, encode};

const HEARTBEAT: Duration = Duration::from_secs(2);

pub type Outbox = mpsc::Receiver<Vec<u8>>;

pub struct Link {
    clock: Arc<Clock>,
    outbox: mpsc::Sender<Vec<u8>>,
    inbox: Mutex<Inbox>,
    loss: SetOnce<Loss>,
    /// Counted, not timed, so that a bridge that was itself stopped does not blame the guest.
    silent_beats: AtomicU32,
}

pub struct Inbox {
    last_id: u32,
    /// Only the latest question is still of interest: a deadline abandons the one before.
    asker: Option<oneshot::Sender<OrRefusal<Bytes>>>,
    pub oom_kills: OomKills,
    pub logs: Logs,
    pub tunnel: Tunnel,
    pub screen: Option<mpsc::Sender<Bytes>>,
}

pub enum StreamEnd {
    Closed { stderr: String },
    Broken(String),
}

impl Link {
    pub fn new(clock: Arc<Clock>) -> (Arc<Self>, Outbox) {
        let (outbox, receiver) = mpsc::channel(16);
        let tunnel = Tunnel::new(outbox.clone(), clock.clone());
        let inbox = Inbox {
            last_id: 0,
            asker: None,
            oom_kills: OomKills::default(),
            logs: Logs::default(),
            tunnel,
            screen: None,
        };
        (
            Arc::new(Self { clock, outbox, inbox: Mutex::new(inbox), loss: SetOnce::new(), silent_beats: 0.into() }),
            receiver,
        )
    }

    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock()
    }

    /// The guest has answered all that it was asked.
    pub fn is_idle(&self) -> bool {
        self.inbox().asker.is_none()
    }

    /// The first reason stands.
    pub fn lose(&self, loss: Loss) {
        let _ = self.loss.set(loss);
    }

    pub async fn lost(&self) -> Loss {
        self.loss.wait().await.clone()
    }

    /// A failure to send shows as the loss of the sandbox.
    pub async fn send(&self, message: &ToGuest) {
        let _ = self.outbox.send(encode(message)).await;
    }

    pub async fn ask<Q: Question + Into<Ask>>(&self, question: Q) -> Result<OrRefusal<Q::Answer>, Loss> {
        // Whatever the engine or this process then takes is not the trial's time.
        let _guest_keeps_time = self.clock.hand_to_sandbox();
        let (asker, answer) = oneshot::channel();
        let id = {
            let mut inbox = self.inbox();
            inbox.asker = Some(asker);
            inbox.last_id += 1;
            inbox.last_id
        };
        let exchange = async {
            self.send(&ToGuest::Ask(id, question.into())).await;
            answer.await
        };
        let malformed = |error| Loss::Broken(format!("the guest's answer is malformed: {error}"));
        tokio::select! {
            biased;
            Ok(answer) = exchange => match answer {
                Ok(encoded) => postcard::from_bytes(&encoded).map(Ok).map_err(malformed),
                Err(refusal) => Ok(Err(refusal)),
            },
            loss = self.lost() => Err(loss),
        }
    }

    /// Moves frames both ways until the guest is gone.
    pub async fn pump(
        &self,
        attached: AttachContainerResults,
        mut outbox: Outbox,
        client: &Client,
        limits: &Limits,
    ) -> StreamEnd {
        let AttachContainerResults { mut output, mut input } = attached;
        let writing = async {
            while let Some(frame) = outbox.recv().await {
                // The reading side sees the same end, and the guest's stderr with it.
                let _ = input.write_all(&frame).await;
            }
            std::future::pending().await
        };
        let reading = async {
            let (mut decoder, mut stderr) = (Decoder::default(), String::new());
            while let Some(Ok(piece)) = output.next().await {
                self.silent_beats.store(0, Ordering::Relaxed);
                match piece {
                    LogOutput::StdOut { message } => decoder.push(&message),
                    other if stderr.len() < 1000 => stderr += other.to_string().trim(),
                    _ => {}
                }
                loop {
                    match decoder.pop() {
                        Ok(Some(message)) => self.receive(message).await,
                        Ok(None) => break,
                        Err(why) => return StreamEnd::Broken(format!("the guest's stream is corrupt: {why}")),
                    }
                }
            }
            StreamEnd::Closed { stderr }
        };
        tokio::select! {
            ending = reading => ending,
            ending = writing => ending,
            why = self.heartbeat(client, limits) => StreamEnd::Broken(why.into()),
        }
    }

    /// Returns why the guest is taken for lost.
    async fn heartbeat(&self, client: &Client, limits: &Limits) -> &'static str {
        // The guest shares the sandbox's CPU quota, so a small one makes its long answers slow.
        let patience = Duration::from_secs_f64(30.0 + 3.0 / limits.cpu);
        loop {
            let _ = self.outbox.try_send(encode(&ToGuest::Lease(self.clock.left() + patience)));
            tokio::time::sleep(HEARTBEAT).await;
            let silent_beats = self.silent_beats.fetch_add(1, Ordering::Relaxed);
            let engine_is_silent = silent_beats > 0 && !client.answers().await;
            // The guest may have spoken during the ping.
            if engine_is_silent && self.silent_beats.load(Ordering::Relaxed) > 0 {
                return "the Docker engine stopped answering";
            }
            if HEARTBEAT * silent_beats > patience {
                return "the sandbox stopped answering";
            }
        }
    }

    async fn receive(&self, message: FromGuest) {
        if let FromGuest::Answer { time, .. } | FromGuest::Time(time) = &message {
            let TimeReport { worked, starved } = *time;
            self.clock.report_from_sandbox(worked, starved);
        }
        let shown = self.inbox().receive(message);
        if let Some((screen, bytes)) = shown {
            let _ = screen.send(bytes).await;
        }
    }
}

impl Inbox {
    /// Returns what is still to be shown on a screen, since that can take a while.
    fn receive(&mut self, message: FromGuest) -> Option<(mpsc::Sender<Bytes>, Bytes)> {
        match message {
            FromGuest::Answer { id, oom_kills, answer, .. } if id == self.last_id => {
                self.oom_kills = oom_kills;
                let _ = self.asker.take()?.send(answer);
            }
            FromGuest::Answer { .. } | FromGuest::Alive | FromGuest::Time(_) => {}
            FromGuest::Terminal(bytes) => {
                self.logs.record_terminal(&bytes);
                return Some((self.screen.clone()?, bytes));
            }
            FromGuest::Log { path, offset, bytes, unsent } => self.logs.write(path, offset, &bytes, unsent),
            FromGuest::LogRemoved(path) => self.logs.remove(&path),
            FromGuest::LogsOverflowed => self.logs.incomplete = true,
            FromGuest::Connected(id) => self.tunnel.open(id),
            FromGuest::Tunnel(id, bytes) => self.tunnel.deliver(id, bytes),
        }
        None
    }
}

//! Runs a task's verifier on what the agent left. If that gives no reward, a control run decides whose fault it is.

use std::time::Duration;

use super::reward;
use super::runtime::Runtime;
use super::verdict::FinalState;
use crate::contract::{ArtifactPath, Fault, OurFailure, SafePath, SeparateVerifier, Verifier};
use crate::evidence::{Files, Rewards};
use crate::frames::{
    ARTIFACTS, Halt, Program, REWARD_FILES, ReadVerifierLogs, Run, SetAgentEnv, ShareVerifierLogs, VERIFIER_LOGS,
};
use crate::sandbox::{Loss, Sandbox, excerpt_to_bytes};

const TESTS: &str = "/tests";
const SCRIPT: &str = "test.sh";
/// Of each end of the verifier's output.
const KEPT_OUTPUT_BYTES: usize = 1 << 20;

pub struct Grading {
    pub rewards: Result<Rewards, OurFailure>,
    /// The verifier's output and logs.
    pub files: Files,
}

pub struct Grader<'a> {
    pub verifier: &'a Verifier,
    pub runtime: &'a Runtime,
    pub agents_sandbox: &'a Sandbox,
}

/// Why one run of the verifier gave no reward.
enum NoReward {
    /// It could be the agent's doing, or the task's. The text completes "the verifier ...".
    Unexplained(String),
    Ours(OurFailure),
}

impl Grading {
    pub fn failed(failure: OurFailure) -> Self {
        Self { rewards: Err(failure), files: Files::new() }
    }
}

impl Grader<'_> {
    pub async fn grade(&self, final_state: &FinalState) -> Grading {
        let mut files = Files::new();
        let graded = match final_state {
            FinalState::Read { .. } => self.verify(self.agents_sandbox, &mut files).await,
            FinalState::Lost(loss) => Err(loss.clone().into()),
            FinalState::Cancelled => Err(NoReward::Ours(OurFailure::Cancelled)),
        };
        let rewards = match graded {
            Ok(rewards) => Ok(rewards),
            Err(NoReward::Ours(failure)) => Err(failure),
            Err(NoReward::Unexplained(why)) => self.run_control(&why, &mut files).await,
        };
        Grading { rewards, files }
    }

    /// If the verifier works on the untouched task, the agent broke it, and that scores 0.
    async fn run_control(&self, why: &str, files: &mut Files) -> Result<Rewards, OurFailure> {
        log::debug!("{}: the verifier {why}; trying it on the untouched task", self.agents_sandbox.plan.cell);
        let mut control_files = Files::new();
        let untouched = self.agents_sandbox.start_untouched();
        untouched.check_as_second().await.map_err(Loss::into_start_failure)?;
        let control = self.verify(&untouched, &mut control_files).await;
        for (path, content) in control_files {
            add_file(files, &format!("control/{path}"), content);
        }
        match control {
            Ok(_) => {
                let note = format!("The verifier {why}. It works on the untouched task, so the reward is 0.\n");
                add_file(files, "no-reward.txt", note.into());
                Ok(Rewards::zero())
            }
            Err(NoReward::Unexplained(again)) => {
                let why = format!("the verifier {why}; on the untouched task it {again}, so the task is at fault");
                Err(OurFailure::Fault(Fault::VerifierFailure, why))
            }
            Err(NoReward::Ours(failure)) => Err(failure),
        }
    }

    /// `work` is the sandbox that is to be graded.
    async fn verify(&self, work: &Sandbox, files: &mut Files) -> Result<Rewards, NoReward> {
        // The agent's variables are not the verifier's.
        work.demand(SetAgentEnv(Vec::new())).await?;
        let Some(separate) = &self.verifier.separate else {
            self.collect(work).await?;
            return self.run_tests(work, files).await;
        };
        let image = self.runtime.verifier_image.as_ref().unwrap_or(&self.runtime.image);
        let own = work.start_another(work.plan.for_verifier(separate, image.clone()));
        self.collect(work).await?;
        own.check_limits().await.map_err(NoReward::Ours)?;
        work.copy_to(&own, &artifact_paths(separate)).await?.map_err(could_not("get the artifacts"))?;
        self.run_tests(&own, files).await
    }

    /// As in Harbor, a step that fails only leaves its artifact missing.
    async fn collect(&self, work: &Sandbox) -> Result<(), Loss> {
        for step in &self.verifier.collect {
            let run = Run::new(Program::Script(step.command.clone()), Duration::from_secs_f64(step.timeout_s), 0);
            let _ = work.ask(Run { user: Some(user_or_images(step.user.as_ref(), work)), ..run }).await?;
            // The step ran the agent's programs, and none of them may live to see the tests.
            work.demand(Halt).await?;
        }
        Ok(())
    }

    async fn run_tests(&self, sandbox: &Sandbox, files: &mut Files) -> Result<Rewards, NoReward> {
        let Verifier { files: tests, timeout_s, user, env, .. } = self.verifier;
        let mut script = format!("{TESTS}/{SCRIPT}");
        if tests.is_empty() {
            // The verifier's image has them.
            script = format!("chmod +x {script} 2>/dev/null; {script}");
        } else {
            sandbox.place_with_script(TESTS, tests, SCRIPT).await?.map_err(could_not("be copied in"))?;
        }
        sandbox.empty(VERIFIER_LOGS).await?.map_err(could_not("clear its logs"))?;
        sandbox.ask(ShareVerifierLogs).await?.map_err(could_not("write its logs"))?;

        let run = Run {
            user: Some(user_or_images(user.as_ref(), sandbox)),
            env: env.clone().into_iter().collect(),
            ..Run::new(Program::Script(script), Duration::from_secs_f64(*timeout_s), KEPT_OUTPUT_BYTES)
        };
        let ran = sandbox.ask(run).await?.map_err(could_not("start"))?;
        sandbox.demand(Halt).await?;
        for (path, content) in sandbox.demand(ReadVerifierLogs).await? {
            add_file(files, &path, content.into());
        }
        add_file(files, "output.txt", excerpt_to_bytes(&ran.output));

        if ran.exit.is_none() {
            return Err(NoReward::Unexplained(format!("did not end within {timeout_s} s")));
        }
        let [json, text] = REWARD_FILES.map(|name| files.get(name).map(Vec::as_slice));
        reward::read(json, text).map_err(NoReward::Unexplained)
    }
}

fn artifact_paths(separate: &SeparateVerifier) -> Vec<ArtifactPath> {
    let mut paths = separate.artifacts.clone();
    if paths.iter().all(|artifact| artifact.path != ARTIFACTS) {
        paths.insert(0, ArtifactPath { path: ARTIFACTS.into(), exclude: Vec::new() });
    }
    paths
}

fn user_or_images(user: Option<&String>, sandbox: &Sandbox) -> String {
    user.unwrap_or(&sandbox.plan.image.user).clone()
}

/// A file whose name is not safe is left out.
fn add_file(files: &mut Files, path: &str, content: Vec<u8>) {
    if let Ok(path) = SafePath::new(path) {
        files.insert(path, content);
    }
}

fn could_not(step: &str) -> impl FnOnce(String) -> NoReward {
    move |why| NoReward::Unexplained(format!("could not {step} ({why})"))
}

impl From<Loss> for NoReward {
    fn from(loss: Loss) -> Self {
        match loss {
            Loss::OutOfMemory => Self::Unexplained("lost its sandbox to limits.memory_mb".into()),
            Loss::NeverStarted(why) => Self::Ours(OurFailure::ContainerStart(why)),
            Loss::Broken(why) => Self::Ours(OurFailure::Fault(Fault::SandboxFailure, why)),
        }
    }
}

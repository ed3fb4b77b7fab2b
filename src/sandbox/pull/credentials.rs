//! The user's login for a registry, from Docker's `config.json` or the credential helper that it names.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::auth::DockerCredentials;
use docker_credential::CredentialRetrievalError::{ConfigNotFound, ConfigReadError, HelperFailure};
use docker_credential::DockerCredential::{IdentityToken, UsernamePassword};

use crate::off_thread::off_thread;

/// A helper can wait for ever, for a keyring that nobody unlocks.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// The error says why there is none.
pub async fn find(server: &str) -> Result<DockerCredentials> {
    let asked = server.to_owned();
    let lookup = off_thread(move || docker_credential::get_credential(&asked));
    let found = tokio::time::timeout(HELPER_TIMEOUT, lookup).await.context("the credential helper did not answer")?;
    let blank = DockerCredentials { serveraddress: Some(server.into()), ..Default::default() };
    match found {
        Ok(IdentityToken(token)) => Ok(DockerCredentials { identitytoken: Some(token), ..blank }),
        Ok(UsernamePassword(user, secret)) => {
            Ok(DockerCredentials { username: Some(user), password: Some(secret), ..blank })
        }
        // What it printed could hold a secret, and this goes into a result.
        Err(HelperFailure { helper, .. }) => bail!("{helper} gave none"),
        Err(ConfigNotFound | ConfigReadError) => bail!("Docker's config.json is missing or unreadable"),
        Err(error) => Err(error.into()),
    }
}

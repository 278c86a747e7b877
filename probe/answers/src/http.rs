//! JSON over HTTP, to one address and no other.

use std::time::Duration;

use probe_compare::base::words::counted;
use serde_json::Value;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const MOST_REPLY_BYTES: u64 = 64 << 20;
const MOST_QUOTED_CHARACTERS: usize = 300;
/// For all that does not run the model.
const SHORT_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{url} cannot be reached: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("{url} has not answered in {}; --timeout gives it longer", counted(*seconds, "second"))]
    Hung { url: String, seconds: u64 },
    #[error("{url} refuses with status {status}: {message}")]
    Refused { url: String, status: u16, message: String },
    #[error("{url} gives no JSON, but {start:?}")]
    NotJson { url: String, start: String },
}

#[derive(Clone)]
pub struct Http {
    agent: Agent,
    address: String,
    key: Option<String>,
    /// For a completion.
    wait: Duration,
}

impl Http {
    pub fn new(address: &str, key: Option<String>, wait: Duration) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        // A proxy or a redirect would hand the prompts and the key to another address.
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        // A server may close an idle connection just as it is used again.
        let agent = config.max_idle_connections(0).tls_config(tls).build().into();
        Self { agent, address: address.trim_end_matches('/').trim_end_matches("/v1").into(), key, wait }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.address)
    }

    pub fn get_text(&self, path: &str) -> Result<String, Failure> {
        self.send(path, None, self.wait.min(SHORT_WAIT), "")
    }

    pub fn get(&self, path: &str) -> Result<Value, Failure> {
        self.parsed(path, &self.get_text(path)?)
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value, Failure> {
        self.parsed(path, &self.send(path, Some(body), self.wait.min(SHORT_WAIT), "")?)
    }

    /// vLLM puts `id` into its own name for the request.
    pub fn post_completion(&self, path: &str, body: &Value, id: &str) -> Result<Value, Failure> {
        self.parsed(path, &self.send(path, Some(body), self.wait, id)?)
    }

    fn send(&self, path: &str, body: Option<&Value>, wait: Duration, id: &str) -> Result<String, Failure> {
        let url = self.url(path);
        let failure = |error: ureq::Error| match error {
            ureq::Error::Timeout(_) => Failure::Hung { url: url.clone(), seconds: wait.as_secs() },
            other => Failure::Unreachable { url: url.clone(), cause: self.quoted(&other.to_string()) },
        };
        let mut request = ureq::http::Request::builder().method(if body.is_some() { "POST" } else { "GET" }).uri(&url);
        if let Some(key) = &self.key {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        if !id.is_empty() {
            request = request.header("X-Request-Id", id);
        }
        let request =
            request.header("Content-Type", "application/json").body(body.map_or(String::new(), Value::to_string));
        let request = self.agent.configure_request(request.map_err(|error| failure(error.into()))?);
        let mut reply = self.agent.run(request.timeout_global(Some(wait)).build()).map_err(failure)?;
        let bytes = reply.body_mut().with_config().limit(MOST_REPLY_BYTES).read_to_vec().map_err(failure)?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        if reply.status().is_success() {
            return Ok(text);
        }
        let error: Value = serde_json::from_str(&text).unwrap_or_default();
        let message =
            [&error["error"]["message"], &error["message"], &error["error"]].into_iter().find_map(Value::as_str);
        Err(Failure::Refused { url, status: reply.status().as_u16(), message: self.quoted(message.unwrap_or(&text)) })
    }

    fn parsed(&self, path: &str, text: &str) -> Result<Value, Failure> {
        serde_json::from_str(text).map_err(|_| Failure::NotJson { url: self.url(path), start: self.quoted(text) })
    }

    /// A server may repeat the key in its complaint.
    fn quoted(&self, text: &str) -> String {
        let text = self.key.as_ref().map_or(text.into(), |key| text.replace(key, "<hidden>"));
        text.trim().chars().take(MOST_QUOTED_CHARACTERS).collect()
    }
}

//! Requests to etcd, through the JSON gateway that it serves on its clients' port.

use std::{
    fmt,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use ureq::{Agent, RequestBuilder, typestate::WithBody};

use crate::{
    Credentials, Error, Location, gateway,
    socket::{self, Opened},
};

/// The codes of gRPC, which the gateway passes on.
const INVALID_ARGUMENT: u64 = 3;
const PERMISSION_DENIED: u64 = 7;
const UNAVAILABLE: u64 = 14;
const UNAUTHENTICATED: u64 = 16;

/// Any clock can hold this.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// The pause after a refused login doubles from the first of these to the second.
const LOGIN_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];

/// Exponential backoff of logins. Each costs etcd about 0.1 s of hashing, right or wrong, so a few
/// pollers with a stale password would starve the nodes' lease renewals.
struct Backoff {
    refusal: Error,
    pause: Duration,
    until: Instant,
}

impl Backoff {
    fn after(refusal: Error, earlier: Option<&Self>) -> Self {
        let [first, longest] = LOGIN_PAUSES;
        let pause = earlier.map_or(first, |it| longest.min(it.pause * 2));
        // A change of password refuses every client at once, and jitter spreads their next tries.
        let jitter = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX);
        Self { refusal, pause, until: Instant::now() + pause.mul_f64(1.0 - jitter / 4.0) }
    }
}

pub struct Etcd {
    agent: Agent,
    /// The one that answered last comes first.
    urls: Vec<String>,
    login: Option<(String, String)>,
    token: Option<String>,
    backoff: Option<Backoff>,
    /// For one request to one endpoint.
    pub timeout: Duration,
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Etcd").field(&self.urls).finish()
    }
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn decode(value: &Value) -> Vec<u8> {
    value.as_str().and_then(|it| BASE64_STANDARD.decode(it).ok()).unwrap_or_default()
}

/// The gateway gives 64-bit numbers as text, and leaves out what is zero.
pub fn number(value: &Value) -> i64 {
    value.as_str().and_then(|it| it.parse().ok()).unwrap_or(0)
}

impl Etcd {
    pub fn new(
        location: &Location,
        credentials: &Credentials,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let builder =
            Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        let (builder, is_secure) = credentials.secure(builder, location.needs_tls)?;
        let scheme = if is_secure { "https" } else { "http" };
        let mut urls =
            Vec::from_iter(location.endpoints.iter().map(|it| format!("{scheme}://{it}")));
        // Every process is given the same list. A random order spreads them over the endpoints, and
        // over those that are left when one fails.
        urls.sort_by_cached_key(|_| getrandom::u32().unwrap_or(0));
        Ok(Self {
            agent: socket::agent(builder.build(), None),
            urls,
            login: credentials.login()?,
            token: None,
            backoff: None,
            timeout,
        })
    }

    /// Tries each endpoint once. So a change may be made twice, or made though this fails.
    pub fn call(&mut self, method: &str, request: &Value) -> Result<Value, Error> {
        let mut failures = Vec::new();
        for _ in 0..self.urls.len() {
            match self.call_first(method, request) {
                Err(Error::Unreachable(why)) => {
                    failures.push(format!("at {}, {why}", self.urls[0]))
                }
                result => return result,
            }
            self.urls.rotate_left(1);
        }
        Err(Error::Unreachable(failures.join("; ")))
    }

    fn call_first(&mut self, method: &str, request: &Value) -> Result<Value, Error> {
        let backoff = self.backoff.as_ref().filter(|it| Instant::now() < it.until);
        if self.token.is_some() || self.login.is_none() {
            match self.post(method, request) {
                // A token runs out, and is void once any user has changed.
                Err(Error::Denied(_)) if self.token.is_some() && backoff.is_none() => {}
                result => return result,
            }
        } else if let Some(backoff) = backoff {
            return Err(backoff.refusal.clone());
        }
        // A user whose role lacks a permission logs in well, and is refused only afterwards.
        let result = self.log_in().and_then(|()| self.post(method, request));
        match &result {
            Ok(_) => self.backoff = None,
            Err(refusal @ Error::Denied(_)) => {
                self.backoff = Some(Backoff::after(refusal.clone(), self.backoff.as_ref()));
            }
            Err(_) => {}
        }
        result
    }

    fn log_in(&mut self) -> Result<(), Error> {
        self.token = None;
        let login = self
            .login
            .as_ref()
            .map(|(name, password)| json!({ "name": name, "password": password }));
        let answer = self.post("auth/authenticate", &login.unwrap_or_default())?;
        self.token = answer["token"].as_str().map(str::to_owned);
        Ok(())
    }

    /// The endpoint that the next request goes to.
    pub fn url(&self) -> &str {
        &self.urls[0]
    }

    /// A request whose answers may stream for some time, on a connection of its own.
    pub fn stream(&self, method: &str, life: Duration, opened: Opened) -> RequestBuilder<WithBody> {
        self.prepare(&socket::agent(self.agent.config().clone(), Some(opened)), method, life)
    }

    fn prepare(&self, agent: &Agent, method: &str, limit: Duration) -> RequestBuilder<WithBody> {
        let post = agent.post(format!("{}/v3/{method}", self.url()));
        let post = self.token.iter().fold(post, |post, it| post.header("Authorization", it));
        post.config().timeout_global(Some(limit.min(LONGEST_WAIT))).build()
    }

    fn post(&self, method: &str, request: &Value) -> Result<Value, Error> {
        let url = self.url();
        let unreachable = |error| Error::Unreachable(gateway::explain_silence(&error, url));
        let post = self.prepare(&self.agent, method, self.timeout);
        let mut response = post.send(request.to_string()).map_err(unreachable)?;
        let body = response.body_mut().read_to_vec().map_err(unreachable)?;
        let Ok(mut answer @ Value::Object(_)) = serde_json::from_slice(&body) else {
            return Err(Error::Unreachable(gateway::explain_page(response.status(), &body)));
        };
        // A method that streams wraps each of its answers.
        for wrapper in ["result", "error"] {
            if answer[wrapper].is_object() {
                answer = answer[wrapper].take();
            }
        }
        if answer["header"].is_object() {
            return Ok(answer);
        }
        let why = answer["message"]
            .as_str()
            .unwrap_or("the answer is not etcd's")
            .escape_debug()
            .to_string();
        Err(match answer["code"].as_u64().or(answer["grpc_code"].as_u64()) {
            Some(INVALID_ARGUMENT)
                if self.login.is_none() && why.contains("user name is empty") =>
            {
                Error::Denied("it needs a user; give --etcd-user, or set FARKV_ETCD_USER".into())
            }
            Some(INVALID_ARGUMENT | PERMISSION_DENIED | UNAUTHENTICATED) => Error::Denied(why),
            _ if why.contains("authentication is not enabled") => Error::Denied(why),
            Some(UNAVAILABLE) => Error::Unreachable(gateway::explain_unavailable(why, url)),
            _ => Error::Unreachable(why),
        })
    }
}

//! The client's calls as futures.

use std::{
    fmt,
    ops::Range,
    panic::resume_unwind,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use futures_channel::oneshot;
use layouts::{Version, record::LEAST_BLOCKS_BYTES};

use crate::{
    Call, Client, Conditional, Entry, Error, Metadata, Options, Replies, Scan,
    protocol::op::{CallResult, Outcome, Sink},
    runtime::{Answer, Needs, Reactor, spawn},
    types::{Kind, OwnedCall, Ttl},
};

/// A value up to this size is written on the task's own thread, where that needs no waiting.
const AT_ONCE_BYTES: usize = 16 << 10;
/// A value up to this size shares a window with the calls of other tasks.
const SHARED_BYTES: usize = LEAST_BLOCKS_BYTES - 1;

/// A [`Client`] whose calls are `Send` futures, for tokio or any other executor.
///
/// Each call does what the blocking one of its name does. The calls of all tasks are gathered into
/// batches on a few lanes, each with a thread that polls briefly and then sleeps. On `shm`, a small
/// call that need not wait is done at once, on the task's thread. Each call ends by itself: one that
/// waits for memory, for a hot key or for one node of a cluster holds back only the calls that need the same.
///
/// A future may be dropped at any time, and that never blocks. A call that has not yet reached a
/// lane then does nothing, and any other runs to its end, so a dropped write may be applied, even
/// after a later read. To bound a write and then learn its fate, use [`AsyncClient::with_timeout`].
///
/// ```
/// # let server = kv_server::Server::start(kv_server::Config::new(16 << 20).listen("127.0.0.1:0"))?;
/// # let address = server.address();
/// # tokio::runtime::Runtime::new()?.block_on(async {
/// let client = kv_client::AsyncClient::connect(address).await?;
/// client.with_ttl(std::time::Duration::from_secs(30)).put("greeting", "hello").await?;
/// assert_eq!(client.get("greeting").await?.unwrap().value, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(()) })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct AsyncClient {
    reactor: Arc<Reactor<Client>>,
    ttl: Ttl,
    timeout: Duration,
}

impl From<Client> for AsyncClient {
    /// Shares a client's connection, and what it has registered.
    fn from(client: Client) -> Self {
        let Client { ttl, timeout, .. } = client;
        let lanes = client.route.dialler().options.lanes;
        Self { reactor: Arc::new(Reactor::new(client, lanes)), ttl, timeout }
    }
}

impl AsyncClient {
    /// Like [`Client::connect`].
    pub async fn connect(address: impl ToString) -> Result<Self, Error> {
        Self::connect_with(address, Options::default()).await
    }

    /// Like [`Client::connect_with`].
    pub async fn connect_with(address: impl ToString, options: Options) -> Result<Self, Error> {
        let (address, (sender, receiver)) = (address.to_string(), oneshot::channel());
        let connect =
            move || _ = sender.send(Client::connect_with(&address, options).map(Self::from));
        spawn("farkv-dialler", connect).map_err(Error::not_applied)?;
        receiver.await.expect("connecting panicked")
    }

    /// Like [`Client::with_ttl`].
    #[must_use]
    pub fn with_ttl(&self, ttl: impl Into<Option<Duration>>) -> Self {
        Self { ttl: Ttl::new(ttl.into()), ..self.clone() }
    }

    /// Like [`Client::with_timeout`].
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Like [`Client::is_inherited`].
    pub fn is_inherited(&self) -> bool {
        self.reactor.client().is_inherited()
    }

    /// A blocking handle on the same connection, with the same settings.
    pub fn blocking(&self) -> Client {
        let Self { ttl, timeout, .. } = *self;
        Client { ttl, timeout, ..self.reactor.client().clone() }
    }

    /// Runs any blocking calls, such as [`Client::stats`] or [`Client::batch_into`], on one of the
    /// client's threads. The time that it waits for one comes off their deadline.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Client) -> T + Send + 'static,
    ) -> T {
        self.run_as(Needs { writes: true, keys: Vec::new() }, work).await
    }

    /// Like [`AsyncClient::run`], for work that makes just these calls. If it has to wait for memory or
    /// for a node, it then holds back no work that does not.
    #[doc(hidden)]
    pub fn run_calls<T: Send + 'static, W: FnOnce(&Client) -> T + Send + 'static>(
        &self,
        calls: &[Call<'_>],
        work: W,
    ) -> impl Future<Output = T> + use<'_, T, W> {
        let has_nodes = !self.is_inherited() && self.reactor.client().route.is_cluster();
        let keys = calls.iter().filter(|_| has_nodes).map(|it| it.key.to_vec()).collect();
        let writes = calls.iter().any(|it| it.kind.writes_record());
        self.run_as(Needs { writes, keys }, work)
    }

    async fn run_as<T: Send + 'static>(
        &self,
        needs: Needs,
        work: impl FnOnce(&Client) -> T + Send + 'static,
    ) -> T {
        let (mut client, since) = (self.blocking(), Instant::now());
        let answer = self.reactor.work(needs, self.timeout, move || {
            client.timeout = client.timeout.saturating_sub(since.elapsed());
            work(&client)
        });
        answer
            .await
            .expect("work is dropped only with its future")
            .unwrap_or_else(|it| resume_unwind(it))
    }

    /// Like [`Client::get`].
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Entry>, Error> {
        let (outcome, value) = self.answer(Call::get(key.as_ref())).await?;
        Ok(outcome.read().map(|version| Entry { value, version }))
    }

    /// Like [`Client::get_into_slices`]. It owns the buffer until the call ends, and gives it back.
    pub async fn get_into<B: AsMut<[u8]> + Send + 'static>(
        &self,
        key: impl AsRef<[u8]>,
        mut buffer: B,
    ) -> (Result<Option<(usize, Version)>, Error>, B) {
        let own = key.as_ref().to_vec();
        let work = move |it: &Client| (it.get_into_slices(own, &mut [buffer.as_mut()]), buffer);
        self.run_calls(&[Call::get(key.as_ref())], work).await
    }

    /// Like [`Client::get_range`].
    pub async fn get_range(
        &self,
        key: impl AsRef<[u8]>,
        range: Range<usize>,
    ) -> Result<Option<Entry>, Error> {
        let (outcome, value) = self.answer(Call::get_range(key.as_ref(), range)).await?;
        Ok(outcome.read().map(|version| Entry { value, version }))
    }

    /// Like [`Client::touch`].
    pub async fn touch(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::touch(key.as_ref())).await?.is_found())
    }

    /// Like [`Client::contains`].
    pub async fn contains(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::contains(key.as_ref())).await?.is_found())
    }

    /// Like [`Client::metadata`].
    pub async fn metadata(&self, key: impl AsRef<[u8]>) -> Result<Option<Metadata>, Error> {
        Ok(self.plain(Call::metadata(key.as_ref())).await?.metadata())
    }

    /// It copies the value, which [`AsyncClient::put_from`] does not.
    pub async fn put(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<Version, Error> {
        Ok(self.plain(Call::put(key.as_ref(), value.as_ref())).await?.written())
    }

    /// Like [`Client::put`]. It owns the value until the call ends, and gives it back.
    pub async fn put_from<B: AsRef<[u8]> + Send + 'static>(
        &self,
        key: impl AsRef<[u8]>,
        value: B,
    ) -> (Result<Version, Error>, B) {
        let own = key.as_ref().to_vec();
        let work = move |it: &Client| (it.put(own, &value), value);
        self.run_calls(&[Call::put(key.as_ref(), &[])], work).await
    }

    /// Like [`Client::put_if_absent`].
    pub async fn put_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        let call = Call::put_if_absent(key.as_ref(), value.as_ref());
        Ok(self.plain(call).await?.conditional(Outcome::written))
    }

    /// Like [`Client::put_or_touch`].
    pub async fn put_or_touch(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        let call = Call::put_or_touch(key.as_ref(), value.as_ref());
        Ok(self.plain(call).await?.conditional(Outcome::written))
    }

    /// Like [`Client::compare_and_swap`].
    pub async fn compare_and_swap(
        &self,
        key: impl AsRef<[u8]>,
        version: Version,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        let call = Call::compare_and_swap(key.as_ref(), version, value.as_ref());
        Ok(self.plain(call).await?.conditional(Outcome::written))
    }

    /// Like [`Client::expire`].
    pub async fn expire(
        &self,
        key: impl AsRef<[u8]>,
        ttl: impl Into<Option<Duration>>,
    ) -> Result<bool, Error> {
        Ok(self.plain(Call::expire(key.as_ref(), ttl)).await?.is_found())
    }

    /// Like [`Client::delete`].
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::delete(key.as_ref())).await?.is_found())
    }

    /// Like [`Client::delete_version`].
    pub async fn delete_version(
        &self,
        key: impl AsRef<[u8]>,
        version: Version,
    ) -> Result<Conditional<()>, Error> {
        Ok(self.plain(Call::delete_version(key.as_ref(), version)).await?.conditional(drop))
    }

    /// Like [`Client::increment`].
    pub async fn increment(&self, key: impl AsRef<[u8]>, by: i64) -> Result<i64, Error> {
        Ok(self.plain(Call::increment(key.as_ref(), by)).await?.counted())
    }

    /// Like [`Client::increment_within`].
    pub async fn increment_within(
        &self,
        key: impl AsRef<[u8]>,
        by: i64,
        window: Duration,
    ) -> Result<i64, Error> {
        Ok(self.plain(Call::increment_within(key.as_ref(), by, window)).await?.counted())
    }

    /// It copies the calls. A batch of one joins those of other tasks, and has no cost of its own.
    /// For a batch with buffers of its own, use [`AsyncClient::run_calls`].
    pub async fn batch(&self, calls: &[Call<'_>]) -> Replies {
        if let [call] = calls {
            let answer = self.answer(call.or_ttl(self.ttl)).await;
            let (outcome, values) = answer.unwrap_or_else(|it| (Outcome::Failed(it), Vec::new()));
            return Replies {
                results: vec![CallResult { outcome, ..CallResult::PENDING }],
                values,
            };
        }
        let own: Vec<_> = calls.iter().map(OwnedCall::new).collect();
        self.run_calls(calls, move |client| {
            let (calls, mut replies): (Vec<_>, _) =
                (own.iter().map(OwnedCall::call).collect(), Replies::default());
            client.batch(&calls, &mut replies);
            replies
        })
        .await
    }

    /// Like [`Client::scan`].
    pub fn scan(&self, prefix: impl AsRef<[u8]>) -> AsyncScan {
        AsyncScan { client: self.clone(), scan: Some(self.blocking().scan(prefix)), step: None }
    }

    async fn plain(&self, call: Call<'_>) -> Result<Outcome, Error> {
        Ok(self.answer(call.or_ttl(self.ttl)).await?.0)
    }

    async fn answer(&self, call: Call<'_>) -> Answer {
        // Even a short range may need all of a long value checked.
        if call.value.len() > SHARED_BYTES || matches!(call.kind, Kind::GetRange(..)) {
            return self.alone(call).await;
        }
        let shared =
            if call.kind == Kind::Get { Call { kind: Kind::GetPlain, ..call } } else { call };
        let (answer, waited) = match self.at_once(shared) {
            Some(answer) => (answer, Duration::ZERO),
            None => {
                let (since, answer) = (Instant::now(), self.reactor.request(&shared, self.timeout));
                (answer.await.expect("a call panicked"), since.elapsed())
            }
        };
        match answer {
            Ok((Outcome::Present(_), _)) if call.kind == Kind::Get => {
                self.with_timeout(self.timeout.saturating_sub(waited)).alone(call).await
            }
            answer => answer,
        }
    }

    async fn alone(&self, call: Call<'_>) -> Answer {
        let (own, mut value) = (OwnedCall::new(&call), Vec::new());
        let work = move |it: &Client| Ok((it.single(own.call(), Sink::new(&mut value))?, value));
        self.run_calls(&[call], work).await
    }

    /// None if the call would have to wait. It has then changed nothing.
    fn at_once(&self, call: Call<'_>) -> Option<Answer> {
        (call.value.len() <= AT_ONCE_BYTES).then_some(())?;
        let (client, mut value) = (self.reactor.client(), Vec::new());
        match client.dispatch_without_waiting(call, Sink::new(&mut value)) {
            Outcome::Pending | Outcome::PutOff(_) | Outcome::Failed(Error::Full) => None,
            outcome => Some(client.conclude(outcome, Ok(())).map(|it| (it, value))),
        }
    }
}

impl fmt::Debug for AsyncClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncClient").field(&self.blocking()).finish()
    }
}

type Item = Option<Result<Vec<u8>, Error>>;

/// The keys of a store, from [`AsyncClient::scan`].
#[derive(Debug)]
pub struct AsyncScan {
    client: AsyncClient,
    /// None while a thread has it.
    scan: Option<Scan>,
    step: Option<oneshot::Receiver<thread::Result<(Scan, Item)>>>,
}

impl AsyncScan {
    /// The next key, as [`Scan`] gives it. Dropping this future loses none.
    pub async fn next(&mut self) -> Item {
        if let Some(mut scan) = self.scan.take_if(|it| !it.has_in_hand()) {
            let since = Instant::now();
            let step = move || {
                let item = scan.next_after(since.elapsed());
                (scan, item)
            };
            let needs = Needs { writes: false, keys: Vec::new() };
            self.step = Some(self.client.reactor.work(needs, self.client.timeout, step));
        }
        let Some(step) = &mut self.step else { return self.scan.as_mut()?.next() };
        let (scan, item) = step.await.ok()?.unwrap_or_else(|it| resume_unwind(it));
        (self.scan, self.step) = (Some(scan), None);
        item
    }
}

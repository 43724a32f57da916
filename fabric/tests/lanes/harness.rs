//! A host on loopback with just enough of a node around it, and clients in other processes.

use std::{
    env,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    pin::pin,
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use fabric::{
    AnyLane, Batch, ConnectError, Connector, Deadline, FenceEvent, Host, HostError, Lane,
    LaneError, Region, Serving, Transport, control::Stream,
};
use layouts::{
    Address, ClientId, Epoch, Geometry, SegmentId, Shape,
    control::{
        self, Access, Admission, Answer, Challenge, Greeting, Hello, MAX_OPENING_BYTES, Opening,
        Welcome,
    },
};
use serde::de::DeserializeOwned;

/// Only a test that has already failed waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const REGION_BYTES: u64 = 16 << 20;
const CHILD_VARIABLE: &str = "FARKV_TEST_CLIENT";

pub fn geometry() -> Geometry {
    Geometry::new(Shape { lanes: 300, ..Shape::new(REGION_BYTES, 1) }).unwrap()
}

pub fn segment(number: u32) -> Address {
    geometry().segment_start(SegmentId(number))
}

pub fn patiently() -> Deadline {
    Deadline::after(PATIENCE)
}

pub fn now<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("a real lane's future is ready"),
    }
}

pub fn run(lane: &mut AnyLane, batch: &mut Batch) -> Result<(), LaneError> {
    now(lane.run(batch, &mut patiently()))
}

pub fn read_word(lane: &mut AnyLane, address: Address) -> Result<u64, LaneError> {
    let mut batch = Batch::default();
    let span = batch.read(address, 8);
    run(lane, &mut batch).map(|()| batch.word(span))
}

pub fn swap(lane: &mut AnyLane, address: Address, old: u64, new: u64) -> Result<u64, LaneError> {
    let mut batch = Batch::default();
    let span = batch.cas(address, old, new);
    run(lane, &mut batch).map(|()| batch.word(span))
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Exchanges greetings and reads the opening, as a node does.
pub fn greet(stream: &mut TcpStream) -> Opening {
    stream.read_exact(&mut [0; Greeting::BYTES]).unwrap();
    let mut says = Greeting::ours();
    control::encode_frame(&Challenge::default(), &mut says);
    control::encode_frame(&Answer::Ok(()), &mut says);
    stream.write_all(&says).unwrap();
    read_frame::<Hello>(stream).opening
}

pub fn read_frame<T: DeserializeOwned>(stream: &mut impl Read) -> T {
    let mut input = Vec::new();
    loop {
        let had = input.len();
        input.resize(control::frame_bytes(&input, MAX_OPENING_BYTES).unwrap(), 0);
        stream.read_exact(&mut input[had..]).unwrap();
        if let Some(message) = control::take_frame(&mut input, MAX_OPENING_BYTES).unwrap() {
            return message;
        }
    }
}

/// What a client needs to open lanes.
#[derive(Clone)]
pub struct Client {
    pub node: SocketAddr,
    pub welcome: Welcome,
    pub transport: Transport,
}

impl Client {
    pub fn id(&self) -> ClientId {
        self.welcome.ticket.client
    }

    pub fn connect(&self) -> Result<Connector, ConnectError> {
        Connector::new(
            &self.node.into(),
            &self.welcome,
            geometry(),
            self.transport,
            &Default::default(),
            &mut patiently(),
        )
    }

    pub fn try_lane(&self) -> Result<AnyLane, ConnectError> {
        self.connect()?.open(&mut patiently())
    }

    pub fn lane(&self) -> AnyLane {
        self.try_lane().unwrap()
    }

    /// Runs the test of this name in a process of its own, where [`Client::inherited`] is this.
    pub fn spawn(&self, test: &str) -> Process {
        let child = Command::new(env::current_exe().unwrap())
            .args(["--exact", test])
            .env(CHILD_VARIABLE, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn();
        let process = Process(child.unwrap());
        let mut frame = Vec::new();
        control::encode_frame(&(self.node, &self.welcome, self.transport), &mut frame);
        process.0.stdin.as_ref().unwrap().write_all(&frame).unwrap();
        process
    }

    pub fn inherited() -> Option<Self> {
        env::var_os(CHILD_VARIABLE)?;
        let (node, welcome, transport) = read_frame(&mut std::io::stdin());
        Some(Self { node, welcome, transport })
    }

    /// Fills segments 2 to 9 with ever higher numbers, until a batch fails.
    pub fn scribble(&self) -> LaneError {
        let (mut lane, mut batch) = (self.lane(), Batch::default());
        let failure = (1..).find_map(|round: u64| {
            batch.clear();
            let data = batch.write(segment(2), 8 * geometry().segment_bytes());
            data.as_chunks_mut().0.fill(round.to_le_bytes());
            run(&mut lane, &mut batch).err()
        });
        failure.unwrap()
    }
}

/// A child that is killed when it is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Node {
    pub region: Arc<Region>,
    address: SocketAddr,
    transport: Transport,
    host: Arc<Mutex<Host>>,
    wakes: mpsc::Receiver<()>,
    clients: AtomicU64,
    listener: Option<thread::JoinHandle<()>>,
}

impl Node {
    pub fn start(transport: Transport) -> Self {
        Self::serving("127.0.0.1:0", &[transport]).unwrap()
    }

    /// Its clients use the best of the transports.
    pub fn serving(listen: &str, transports: &[Transport]) -> Result<Self, HostError> {
        Self::with(listen, &Serving { transports: transports.to_vec(), ..Serving::default() })
    }

    pub fn with(listen: &str, serving: &Serving) -> Result<Self, HostError> {
        let region = Arc::new(Region::create(REGION_BYTES).unwrap());
        for (address, data) in layouts::region::format(&geometry()) {
            region.write(address, &data).unwrap();
        }
        let (waker, wakes) = mpsc::channel();
        let wake = Arc::new(move || _ = waker.send(()));
        let host = Host::new(region.clone(), geometry(), serving, wake)?;
        let transport = host.transports()[0];
        let host = Arc::new(Mutex::new(host));
        let socket = TcpListener::bind(listen).unwrap();
        let (address, theirs) = (socket.local_addr().unwrap(), host.clone());
        let listener = Some(thread::spawn(move || {
            for mut stream in socket.incoming().map(Result::unwrap) {
                let Opening::Lane(ticket, request) = greet(&mut stream) else { return };
                let mut stream = Stream::new(stream).unwrap();
                stream.settle(Greeting::ours().first_chunk().unwrap()).unwrap();
                theirs.lock().unwrap().open_lane(ticket, request, stream);
            }
        }));
        Ok(Self { region, address, transport, host, wakes, clients: AtomicU64::new(1), listener })
    }

    pub fn host(&self) -> MutexGuard<'_, Host> {
        self.host.lock().unwrap()
    }

    pub fn admit(&self) -> Client {
        self.admit_to(Access::Write)
    }

    pub fn admit_to(&self, access: Access) -> Client {
        let mut host = self.host();
        let ticket = host.admit(ClientId(self.clients.fetch_add(1, Ordering::Relaxed)), access);
        let shape = *geometry().shape();
        let admission = Admission {
            shape,
            epoch: Epoch(0),
            generations: Vec::new(),
            now: layouts::Moment(0),
            lease_micros: 0,
            flushes: false,
            is_replica: false,
            access,
        };
        let welcome = Welcome { ticket, offers: host.offers(access), admission };
        Client { node: self.address, welcome, transport: self.transport }
    }

    /// Fences a client as a node would, polling only when told to. Returns what is pinned.
    pub fn fence(&self, client: &Client) -> Vec<SegmentId> {
        self.host().fence(client.id());
        loop {
            let events = self.host().poll();
            match &events[..] {
                [] => self.wakes.recv_timeout(PATIENCE).expect("the host calls `wake`"),
                [FenceEvent::Fenced { client: fenced, pinned }] if *fenced == client.id() => {
                    return pinned.clone();
                }
                [FenceEvent::Fenced { .. }, FenceEvent::Released { .. }] => return Vec::new(),
                other => panic!("unexpected events: {other:?}"),
            }
        }
    }

    /// Suspends a client, and returns what is pinned.
    pub fn suspend(&self, client: &Client) -> Vec<SegmentId> {
        self.host().suspend(client.id());
        match self.next_event() {
            FenceEvent::Suspended { client: it, pinned } if it == client.id() => pinned,
            other => panic!("unexpected: {other:?}"),
        }
    }

    pub fn resume(&self, client: &Client) {
        self.host().resume(client.id());
        assert_eq!(self.next_event(), FenceEvent::Resumed { client: client.id() });
    }

    fn next_event(&self) -> FenceEvent {
        loop {
            let event = self.host().poll().pop();
            match event {
                Some(event) => return event,
                None => self.wakes.recv_timeout(PATIENCE).expect("the host calls `wake`"),
            }
        }
    }

    pub fn await_release(&self, client: &Client) {
        let mut events = Vec::new();
        eventually("the batch is released", || {
            events.extend(self.host().poll());
            !self.host().needs_polling()
        });
        assert_eq!(events, [FenceEvent::Released { client: client.id() }]);
    }

    pub fn bytes(&self, address: Address, bytes: usize) -> Vec<u8> {
        let mut data = vec![0; bytes];
        self.region.read(address, &mut data).unwrap();
        data
    }

    pub fn word(&self, address: Address) -> u64 {
        u64::from_le_bytes(self.bytes(address, 8).try_into().unwrap())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Any other opening than a lane's stops the listener.
        _ = fabric::control::open::<()>(&self.address.into(), &Opening::Stats, &mut patiently());
        _ = self.listener.take().map(thread::JoinHandle::join);
    }
}

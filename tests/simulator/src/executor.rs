//! Tasks on one thread in virtual time, in processes that can be stopped and killed.

use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::BinaryHeap,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

/// Virtual nanoseconds.
pub type Time = u64;
pub const MICROSECOND: Time = 1000;
pub const NEVER: Time = Time::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    /// The network and the simulator itself, which nothing stops.
    pub const OUTSIDE: Self = Self(0);
}

/// One wait of one task. Only the first attempt to end it counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Wait {
    task: u32,
    number: u32,
}

struct Task {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    process: Process,
    waits: u32,
}

/// Wakes the tasks that wait on it. They must look again at what they wait for.
#[derive(Debug, Default)]
pub struct Signal(RefCell<Vec<Wait>>);

pub struct Executor {
    now: Arc<AtomicU64>,
    steps: Cell<u64>,
    step_limit: Cell<u64>,
    current: Cell<u32>,
    timers: RefCell<BinaryHeap<Reverse<(Time, Wait)>>>,
    tasks: RefCell<Vec<Task>>,
    /// For each process, when it may next run: [`NEVER`] once it is killed.
    resumes: RefCell<Vec<Time>>,
    has_dead_tasks: Cell<bool>,
}

impl Executor {
    pub fn new(step_limit: u64) -> Self {
        Self {
            now: Arc::default(),
            steps: Cell::new(0),
            step_limit: Cell::new(step_limit),
            current: Cell::new(0),
            timers: RefCell::default(),
            tasks: RefCell::default(),
            resumes: RefCell::new(vec![0]),
            has_dead_tasks: Cell::new(false),
        }
    }

    pub fn now(&self) -> Time {
        self.now.load(Relaxed)
    }

    /// A clock in microseconds that started at some other time.
    pub fn clock(&self, start: u64) -> impl Fn() -> u64 + Send + Sync + use<> {
        let now = self.now.clone();
        move || start + now.load(Relaxed) / MICROSECOND
    }

    pub fn steps(&self) -> u64 {
        self.steps.get()
    }

    pub fn new_process(&self) -> Process {
        let mut resumes = self.resumes.borrow_mut();
        resumes.push(0);
        Process(resumes.len() - 1)
    }

    pub fn spawn(&self, process: Process, future: impl Future<Output = ()> + 'static) {
        let mut tasks = self.tasks.borrow_mut();
        self.wake(Wait { task: tasks.len() as u32, number: 0 }, self.now());
        tasks.push(Task { future: Some(Box::pin(future)), process, waits: 0 });
    }

    /// From each task's next wait, none of the process runs before `until`.
    pub fn stop(&self, process: Process, until: Time) {
        let resume = &mut self.resumes.borrow_mut()[process.0];
        *resume = until.max(*resume);
    }

    /// Each of the process's tasks is dropped at its next wait.
    pub fn kill(&self, process: Process) {
        self.stop(process, NEVER);
        self.has_dead_tasks.set(true);
    }

    pub fn is_dead(&self, process: Process) -> bool {
        self.resumes.borrow()[process.0] == NEVER
    }

    /// Makes [`Self::run`] return.
    pub fn halt(&self) {
        self.step_limit.set(0);
    }

    pub async fn sleep(&self, time: Time) {
        let until = self.now() + time;
        let process = self.tasks.borrow()[self.current.get() as usize].process;
        let is_next = self.timers.borrow().peek().is_none_or(|Reverse((at, _))| until < *at)
            && self.resumes.borrow()[process.0] <= until
            && self.steps() < self.step_limit.get()
            && !self.has_dead_tasks.get();
        if is_next {
            self.advance(until);
        } else {
            // A task that waits for several things at once is woken for each.
            while {
                self.wake(self.this_wait(), until);
                suspend().await;
                self.now() < until
            } {}
        }
    }

    /// Waits for the signal, but no longer than `until`.
    pub async fn wait(&self, signal: &Signal, until: Time) {
        let wait = self.this_wait();
        signal.0.borrow_mut().retain(|&other| self.is_open(other));
        signal.0.borrow_mut().push(wait);
        if until != NEVER {
            self.wake(wait, until);
        }
        suspend().await;
    }

    /// False if `until` comes before `is_ready`.
    pub async fn wait_for(
        &self,
        signal: &Signal,
        until: Time,
        mut is_ready: impl FnMut() -> bool,
    ) -> bool {
        while !is_ready() {
            if self.now() >= until {
                return false;
            }
            self.wait(signal, until).await;
        }
        true
    }

    pub fn notify(&self, signal: &Signal) {
        self.notify_at(signal, self.now());
    }

    /// Ends the present waits on a signal at some time, if they last that long.
    pub fn notify_at(&self, signal: &Signal, at: Time) {
        signal.0.borrow().iter().filter(|&&it| self.is_open(it)).for_each(|&it| self.wake(it, at));
    }

    /// Runs until it is halted, reaches its step limit, or has nothing to do.
    pub fn run(&self) {
        while self.steps() < self.step_limit.get() {
            let Some(Reverse((at, wait))) = self.timers.borrow_mut().pop() else { return };
            if self.is_open(wait) {
                self.resume(wait, at);
            }
            if self.has_dead_tasks.take() {
                self.drop_tasks(|process| self.is_dead(process));
            }
        }
    }

    /// Drops every task, so that none keeps the simulation alive.
    pub fn clear(&self) {
        self.resumes.borrow_mut().fill(NEVER);
        self.drop_tasks(|_| true);
    }

    fn resume(&self, wait: Wait, at: Time) {
        let (index, mut tasks) = (wait.task as usize, self.tasks.borrow_mut());
        match self.resumes.borrow()[tasks[index].process.0] {
            NEVER => return,
            resume if resume > at => return self.wake(wait, resume),
            _ => {}
        }
        tasks[index].waits += 1;
        let Some(mut future) = tasks[index].future.take() else { return };
        drop(tasks);
        self.advance(at);
        self.current.set(wait.task);
        if future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.tasks.borrow_mut()[index].future = Some(future);
        }
    }

    /// Dropping one task may spawn another.
    fn drop_tasks(&self, is_doomed: impl Fn(Process) -> bool) {
        for index in 0.. {
            let future = match self.tasks.borrow_mut().get_mut(index) {
                Some(task) => task.future.take_if(|_| is_doomed(task.process)),
                None => return,
            };
            drop(future);
        }
    }

    fn advance(&self, to: Time) {
        self.now.store(to.max(self.now()), Relaxed);
        self.steps.set(self.steps() + 1);
    }

    fn wake(&self, wait: Wait, at: Time) {
        self.timers.borrow_mut().push(Reverse((at.max(self.now()), wait)));
    }

    fn this_wait(&self) -> Wait {
        let task = self.current.get();
        Wait { task, number: self.tasks.borrow()[task as usize].waits }
    }

    fn is_open(&self, wait: Wait) -> bool {
        self.tasks.borrow()[wait.task as usize].waits == wait.number
    }
}

fn suspend() -> impl Future<Output = ()> {
    let mut has_waited = false;
    poll_fn(move |_| match std::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
}

//! The state of one connection, and what it makes of each request.

use std::{mem, sync::Arc};

use super::{
    COMMANDS, Context, Done, Fault, Outcome, Plain, Run, Spec, Work,
    work::{Command, Reach, Step, Watch},
};
use crate::{
    gateway::Gateway,
    metrics::Counters,
    passwords::Access,
    resp::{Args, Bounds, Protocol, Reply, Request},
};

/// What the event loop must do about a request.
pub enum Plan {
    Reply(Outcome),
    /// Send this, if anything, and close the connection.
    Close(Option<Reply>),
    Work(Work),
}

#[derive(Default)]
struct Transaction {
    commands: Vec<Command>,
    weight: usize,
    /// Whether a command was refused as it was queued. EXEC then runs none.
    is_doomed: bool,
}

pub struct Session {
    pub gateway: Arc<Gateway>,
    pub id: u64,
    /// The number of its event loop.
    thread: usize,
    pub protocol: Protocol,
    pub access: Access,
    transaction: Option<Transaction>,
    pub(super) watch: Option<Watch>,
}

impl Session {
    /// None if the gateway has as many clients as it takes.
    pub fn admit(gateway: &Arc<Gateway>, address: String, thread: usize) -> Option<Self> {
        let (id, access) = (
            gateway.peers.admit(address, gateway.limits.max_clients)?,
            gateway.passwords.at_first(),
        );
        let (gateway, protocol) = (gateway.clone(), Protocol::default());
        Some(Self { gateway, id, thread, protocol, access, transaction: None, watch: None })
    }

    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.gateway.counters[self.thread]
    }

    pub fn context(&self) -> Context<'_> {
        Context { gateway: &self.gateway, may_write: self.access == Access::Write }
    }

    #[inline]
    pub fn bounds(&self) -> Bounds {
        Bounds {
            request_bytes: self.gateway.limits.max_buffer,
            is_authenticated: self.access != Access::None,
        }
    }

    /// The memory of its open transaction.
    pub fn weight(&self) -> usize {
        self.transaction.as_ref().map_or(0, |it| it.weight)
    }

    /// A request's place in [`COMMANDS`] and its plain form, if it has one and may run now.
    #[inline]
    pub fn plain(&self, args: Args<'_>) -> Option<(usize, Plain)> {
        let index = Spec::find(args).ok().filter(|_| self.transaction.is_none())?;
        Some((
            index,
            (COMMANDS[index].plain)(args).filter(|_| self.access >= needed(&COMMANDS[index]))?,
        ))
    }

    pub fn plan(&mut self, request: Request) -> Plan {
        // A web page can make a browser send these, with commands in the body of its request.
        if request.args().is(0, "post") || request.args().is(0, "host:") {
            tracing::warn!("closed a connection that sent HTTP");
            return Plan::Close(None);
        }
        match self.check(request.args()) {
            Ok(spec) => {
                self.dispatch(Command { spec, request }).unwrap_or_else(|it| Plan::Reply(Err(it)))
            }
            Err(Fault::Refused(why)) if request.args().is(0, "exec") => {
                self.end_transaction();
                let why = why.strip_prefix("ERR ").unwrap_or(&why);
                Plan::Reply(
                    Err(format!("EXECABORT Transaction discarded because of: {why}").into()),
                )
            }
            Err(fault) => Plan::Reply(Err(self.doom(fault))),
        }
    }

    fn check(&self, args: Args<'_>) -> Result<&'static Spec, Fault> {
        let index = Spec::find(args)?;
        COMMANDS[index].check_subcommand(args)?;
        self.counters().commands[index].add_one();
        match &COMMANDS[index] {
            spec if self.access >= needed(spec)
                || ["auth", "hello", "quit", "reset"].contains(&spec.name) =>
            {
                Ok(spec)
            }
            _ if self.access == Access::None => Err("NOAUTH Authentication required.".into()),
            spec => Err(Fault::read_only(spec.name)),
        }
    }

    fn doom(&mut self, fault: Fault) -> Fault {
        self.transaction
            .iter_mut()
            .for_each(|it| *it = Transaction { is_doomed: true, ..Transaction::default() });
        fault
    }

    /// Ends the watch too.
    pub(super) fn end_transaction(&mut self) {
        (self.transaction, self.watch) = (None, None);
    }

    fn dispatch(&mut self, command: Command) -> Result<Plan, Fault> {
        let Spec { name, run, .. } = *command.spec;
        let outcome =
            match (run, self.transaction.is_some()) {
                (Run::Quit, _) => return Ok(Plan::Close(Some(Reply::OK))),
                (Run::Exec, true) => return self.exec().map(Plan::Work),
                (Run::Discard, true) => {
                    self.end_transaction();
                    Ok(Reply::OK)
                }
                (Run::Exec | Run::Discard, false) => {
                    Err(format!("ERR {} without MULTI", name.to_uppercase()).into())
                }
                (Run::Multi, false) => {
                    self.transaction = Some(Transaction::default());
                    Ok(Reply::OK)
                }
                (Run::Watch, false) => return self.watch(&command),
                (_, true) if ["multi", "watch", "auth", "hello"].contains(&name) => Err(self
                    .doom(format!("ERR Command '{name}' not allowed inside a transaction").into())),
                (_, true) if name != "reset" => self.queue(command),
                _ => match self.step(command)? {
                    Step::Answered(reply) => Ok(reply),
                    Step::Command(command) => {
                        return self.check_atomic(Work::Command(command)).map(Plan::Work);
                    }
                },
            };
        Ok(Plan::Reply(outcome))
    }

    /// Carries out a command that needs no store.
    fn step(&mut self, command: Command) -> Result<Step, Fault> {
        match command.spec.run {
            Run::Alone(run) => run(command.request.args()).map(Step::Answered),
            Run::Session(run) => run(self, command.request.args()).map(Step::Answered),
            _ => {
                command.reach()?;
                Ok(Step::Command(command))
            }
        }
    }

    fn queue(&mut self, command: Command) -> Outcome {
        let (limit, transaction) =
            (self.gateway.limits.max_buffer, self.transaction.get_or_insert_default());
        if !transaction.is_doomed {
            transaction.weight += command.request.weight() + size_of::<Command>();
            transaction.commands.push(command);
        }
        match transaction.weight > limit {
            true => {
                Err(self
                    .doom(format!("ERR the transaction is over the limit of {limit} bytes").into()))
            }
            false => Ok(Reply::Status("QUEUED".into())),
        }
    }

    /// The commands that need no store run now, since an attempt on a draft may be repeated.
    fn exec(&mut self) -> Result<Work, Fault> {
        let (transaction, watch) =
            (self.transaction.take().unwrap_or_default(), mem::take(&mut self.watch));
        if transaction.is_doomed {
            return Err("EXECABORT Transaction discarded because of previous errors.".into());
        }
        let (mut steps, mut answered) = (Vec::new(), self.context().new_list());
        for command in transaction.commands {
            let step = self.step(command).or_else(|it| it.into_reply().map(Step::Answered))?;
            if let Step::Answered(reply) = &step {
                answered.count(reply)?;
            }
            steps.push(step);
        }
        self.check_atomic(Work::Transaction(steps, watch))
    }

    fn check_atomic(&self, work: Work) -> Result<Work, Fault> {
        match &work {
            Work::Transaction(_, Some(_)) if work.reach() == Reach::Several => {
                Err(Fault::several_keys("a transaction may use only the key that it watches"))
            }
            Work::Command(_) if work.is_walk() => Ok(work),
            _ if self.gateway.is_atomic_only && work.reach() == Reach::Several => {
                Err(Fault::several_keys(
                    "the gateway has --atomic-only, and only work on one key is atomic",
                ))
            }
            _ => Ok(work),
        }
    }

    fn watch(&self, command: &Command) -> Result<Plan, Fault> {
        let watched = self.watch.as_ref().map(|it| &it.key[..]);
        match Reach::of(command.request.args().from(1).chain(watched)) {
            Reach::Key(_) if watched.is_some() => Ok(Plan::Reply(Ok(Reply::OK))),
            Reach::Key(key) => Ok(Plan::Work(Work::Watch(key.to_vec()))),
            _ => Err(Fault::several_keys("a connection may watch one key")),
        }
    }

    /// Takes what its work came to, and returns the reply.
    pub fn conclude(&mut self, done: Done) -> Outcome {
        match done {
            Done::Replied(outcome) => outcome,
            Done::Watched(watch) => {
                self.watch = Some(watch);
                Ok(Reply::OK)
            }
        }
    }
}

fn needed(spec: &Spec) -> Access {
    if spec.writes { Access::Write } else { Access::Read }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.gateway.peers.lock().connected.remove(&self.id);
    }
}

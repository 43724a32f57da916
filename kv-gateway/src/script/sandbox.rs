//! A Lua state for each thread, in which a script can reach nothing but its key's draft.

use std::{
    cell::RefCell,
    collections::HashMap,
    mem,
    rc::Rc,
    time::{Duration, Instant},
};

use kv_client::Draft;
use mlua::{Function, Lua, LuaOptions, MultiValue, StdLib, Value, VmState};

use super::{
    json,
    sources::{Name, Source, name_of},
    values::{Budget, to_lua, to_request},
};
use crate::{
    arguments::Limits,
    commands::{COMMANDS, Fault, Outcome, Run, Spec},
    resp::{Args, Reply},
};

const MOST_COMPILED: usize = 256;

thread_local! {
    static SANDBOX: RefCell<Option<Sandbox>> = const { RefCell::new(None) };
}

/// The script that is running.
#[derive(Default)]
struct Running {
    key: Option<Vec<u8>>,
    draft: Draft,
    /// The error for a write, if it may make none.
    bar: Option<&'static str>,
    deadline: Option<Instant>,
    /// The text of the last error that a command gave it.
    last_error: String,
}

impl Running {
    fn command(&mut self, args: Args<'_>) -> Outcome {
        let spec = &COMMANDS[Spec::find(args).map_err(|fault| match fault {
            Fault::Refused(text) if text.starts_with("ERR wrong") => {
                "ERR Wrong number of args calling command from script".into()
            }
            Fault::Refused(text) if text.contains("with args") => {
                "ERR Unknown command called from script".into()
            }
            fault => fault,
        })?];
        match (spec.run, self.bar) {
            (Run::Alone(run), _) => run(args),
            (Run::Key { .. }, Some(bar)) if spec.writes => Err(bar.into()),
            (Run::Key { one, .. }, _)
                if spec.keys(args)?.all(|it| Some(it) == self.key.as_deref()) =>
            {
                one(args, &mut self.draft)
            }
            (Run::Key { .. } | Run::Walk(_), _) => {
                Err(Fault::several_keys("a script may use only the key that it declares"))
            }
            _ => Err("ERR This Redis command is not allowed from script".into()),
        }
    }
}

pub struct Sandbox {
    lua: Lua,
    pcall: Function,
    compiled: HashMap<Name, Function>,
    running: Rc<RefCell<Running>>,
    timeout: Duration,
    memory_bytes: usize,
}

fn failed(error: mlua::Error) -> Fault {
    format!("ERR the script failed: {}", error.to_string().lines().next().unwrap_or_default())
        .into()
}

impl Sandbox {
    pub fn with<T>(
        limits: &Limits,
        work: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut this = SANDBOX.take().map_or_else(|| Self::new(limits).map_err(failed), Ok)?;
        let result = work(&mut this);
        // Luau does not collect garbage when an allocation fails, so one script's must not starve the next.
        if this.lua.used_memory() < this.memory_bytes / 2 {
            SANDBOX.set(Some(this));
        }
        result
    }

    fn new(limits: &Limits) -> mlua::Result<Self> {
        let lua = Lua::new_with(
            StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::BIT,
            LuaOptions::new(),
        )?;
        let (running, memory_bytes) =
            (Rc::new(RefCell::new(Running::default())), limits.script_memory);
        let (pcall, own) = (lua.globals().get("pcall")?, running.clone());
        let command = lua.create_function(move |lua, args: MultiValue| {
            let running = &mut *own.borrow_mut();
            let reply = to_request(args, memory_bytes).and_then(|it| running.command(it.args()));
            let reply = reply.or_else(Fault::into_reply).unwrap_or(Reply::Null);
            if let Reply::Error(text) = &reply {
                running.last_error = text.to_string();
            }
            to_lua(lua, reply)
        })?;
        let sha1hex = lua.create_function(|lua, text: mlua::LuaString| {
            lua.create_string(name_of(&text.as_bytes()))
        })?;
        let own = running.clone();
        let encode = lua.create_function(move |_, value| {
            let budget = Budget::new(memory_bytes, own.borrow().deadline);
            json::encode(value, budget)
        })?;
        let decode = lua.create_function(move |lua, text: mlua::LuaString| {
            json::decode(lua, &text.as_bytes(), memory_bytes)
        })?;
        lua.load(include_str!("prelude.lua")).set_name("=redis").call::<()>((
            command,
            sha1hex,
            encode,
            decode,
            Value::NULL,
        ))?;
        lua.sandbox(true)?;
        lua.globals().set_readonly(true);
        lua.set_memory_limit(memory_bytes)?;

        // `pcall` can catch this error, but it is raised again at every call and loop.
        let own = running.clone();
        lua.set_interrupt(move |_| match own.try_borrow().ok().and_then(|it| it.deadline) {
            Some(deadline) if Instant::now() > deadline => {
                Err(mlua::Error::runtime("the script is late"))
            }
            _ => Ok(VmState::Continue),
        });
        Ok(Self {
            lua,
            pcall,
            compiled: HashMap::new(),
            running,
            timeout: *limits.script_timeout,
            memory_bytes,
        })
    }

    pub fn compile(&mut self, source: &Source) -> Result<Function, Fault> {
        if let Some(function) = self.compiled.get(&source.name) {
            return Ok(function.clone());
        } else if self.compiled.len() == MOST_COMPILED {
            self.compiled.clear();
        }
        // With text in front, no script is taken for bytecode, which Luau does not check.
        let code = [b"local KEYS, ARGV = ...; ", &source.code[..]].concat();
        let function =
            self.lua.load(code).set_name("@user_script").into_function().map_err(|error| {
                match error {
                    mlua::Error::SyntaxError { message, .. } => {
                        format!("ERR Error compiling script (new function): {message}").into()
                    }
                    error => failed(error),
                }
            })?;
        self.compiled.insert(source.name, function.clone());
        Ok(function)
    }

    /// Runs a script with some arguments, of which so many are its keys.
    ///
    /// As in Redis, a script that fails keeps its writes. One that runs out of time or memory makes none.
    pub fn run(
        &mut self,
        source: &Source,
        (args, keys): (Args<'_>, usize),
        bar: Option<&'static str>,
        deadline: Instant,
        draft: &mut Draft,
    ) -> Outcome {
        let (function, key) =
            (self.compile(source)?, args.get(0).filter(|_| keys > 0).map(<[u8]>::to_vec));
        *self.running.borrow_mut() = Running {
            key,
            draft: draft.clone(),
            bar,
            deadline: Some(deadline),
            ..Running::default()
        };
        let list = |first, count| {
            let strings: Result<Vec<_>, _> =
                args.from(first).take(count).map(|it| self.lua.create_string(it)).collect();
            self.lua.create_sequence_from(strings?)
        };
        let call = || {
            self.pcall.call::<(bool, Value)>((function, list(0, keys)?, list(keys, usize::MAX)?))
        };
        let (result, ended) = (call(), mem::take(&mut *self.running.borrow_mut()));

        let outcome = match result {
            Ok((true, value)) => Budget::new(self.memory_bytes, Some(deadline)).reply(value),
            Ok((false, error)) => Err(match error_text(error, &ended.last_error) {
                text if text.ends_with("not enough memory") => return Err(self.out_of_memory()),
                text => format!("{text} script: {}", source.name.escape_ascii()).into(),
            }),
            Err(mlua::Error::MemoryError(_)) => return Err(self.out_of_memory()),
            Err(error) => Err(failed(error)),
        };
        if Instant::now() > deadline {
            return Err(self.stopped(format_args!("its time of {:?}", self.timeout)));
        }
        *draft = ended.draft;
        outcome
    }

    fn out_of_memory(&self) -> Fault {
        _ = self.lua.gc_collect();
        self.stopped(format_args!("its memory of {} bytes", self.memory_bytes))
    }

    fn stopped(&self, limit: std::fmt::Arguments<'_>) -> Fault {
        format!("ERR the script was stopped at the end of {limit}, and has changed nothing").into()
    }
}

fn error_text(error: Value, of_last_command: &str) -> String {
    let text = match error {
        Value::Table(table) => {
            return table.raw_get("err").unwrap_or_else(|_| "ERR unknown error".to_owned());
        }
        Value::String(text) => text.to_string_lossy(),
        Value::Error(error) => error.to_string().lines().next().unwrap_or_default().to_owned(),
        other => format!("{other:?}"),
    };
    if !text.is_empty() && text == of_last_command { text } else { format!("ERR {text}") }
}

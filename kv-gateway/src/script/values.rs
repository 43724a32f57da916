//! Between Lua's values and RESP's, as Redis converts them.

use std::time::Instant;

use mlua::{Lua, MultiValue, Table, Value};

use crate::{
    commands::{Fault, Outcome},
    resp::{Reply, Request},
};

const MOST_DEPTH: usize = 100;

/// Bounds what is made of a Lua value. A table may hold itself, or hold another twice at each level.
pub struct Budget {
    bytes: usize,
    depth: usize,
    deadline: Option<Instant>,
}

impl Budget {
    pub fn new(bytes: usize, deadline: Option<Instant>) -> Self {
        Self { bytes, depth: 0, deadline }
    }

    /// Pays for a value, and has it converted one level further down.
    pub fn spend<T, E: From<&'static str>>(
        &mut self,
        value: Value,
        convert: impl FnOnce(&mut Self, Value) -> Result<T, E>,
    ) -> Result<T, E> {
        let bytes = size_of::<Reply>() + value.as_string().map_or(0, |it| it.as_bytes().len());
        self.bytes = self.bytes.checked_sub(bytes).ok_or("ERR the script's value is too large")?;
        if self.depth == MOST_DEPTH {
            return Err("ERR the script's value is nested too deeply".into());
        } else if value.is_table() && self.deadline.is_some_and(|it| Instant::now() > it) {
            // A table that has been emptied costs no bytes, and as much time as when it was full.
            return Err("ERR the script is late".into());
        }
        self.depth += 1;
        convert(self, value).inspect(|_| self.depth -= 1)
    }

    pub fn reply(&mut self, value: Value) -> Outcome {
        self.spend(value, |this, value| match value {
            Value::Boolean(true) => Ok(Reply::Integer(1)),
            Value::Integer(number) => Ok(Reply::Integer(number)),
            Value::Number(number) if number.abs() < i64::MAX as f64 => {
                Ok(Reply::Integer(number as i64))
            }
            // That is what Redis's cast comes to on x86-64.
            Value::Number(_) => Ok(Reply::Integer(i64::MIN)),
            Value::String(text) => Ok(Reply::bulk(text.as_bytes())),
            Value::Table(table) => this.reply_of_table(&table),
            _ => Ok(Reply::Null),
        })
    }

    fn reply_of_table(&mut self, table: &Table) -> Outcome {
        let field = |name: &str| table.raw_get(name).unwrap_or(Value::Nil);
        let mut text = |it| {
            self.spend(it, |_, it| Ok::<_, Fault>(it.as_string().map(|it| it.to_string_lossy())))
        };
        if let Some(text) = text(field("err"))? {
            return Ok(Reply::Error(text.into()));
        } else if let Some(text) = text(field("ok"))? {
            return Ok(Reply::Status(text.into()));
        }
        match (field("double"), field("map"), field("set")) {
            (Value::Number(number), ..) => Ok(Reply::Double(number)),
            (Value::Integer(number), ..) => Ok(Reply::Double(number as f64)),
            (_, Value::Table(map), _) => {
                let pairs = map
                    .pairs()
                    .flatten()
                    .map(|(key, value)| Ok((self.reply(key)?, self.reply(value)?)));
                pairs.collect::<Result<_, _>>().map(Reply::Map)
            }
            (.., Value::Table(set)) => set
                .pairs::<_, Value>()
                .flatten()
                .map(|it| self.reply(it.0))
                .collect::<Result<_, _>>()
                .map(Reply::Set),
            _ => table
                .sequence_values()
                .flatten()
                .map(|it| self.reply(it))
                .collect::<Result<_, _>>()
                .map(Reply::Array),
        }
    }
}

/// The arguments of `redis.call`.
pub fn to_request(args: MultiValue, most_bytes: usize) -> Result<Request, Fault> {
    if args.is_empty() {
        return Err("ERR Please specify at least one argument for this call".into());
    }
    let (mut request, mut budget) = (Request::default(), Budget::new(most_bytes, None));
    for value in args {
        budget.spend(value, |_, value| {
            match value {
                Value::String(text) => request.push(&text.as_bytes()),
                Value::Integer(number) => request.push(number.to_string().as_bytes()),
                Value::Number(number) => request.push(number.to_string().as_bytes()),
                _ => return Err(Fault::from("ERR Command arguments must be strings or integers")),
            }
            Ok(())
        })?;
    }
    Ok(request)
}

/// For the replies of the commands that a script may call.
pub fn to_lua(lua: &Lua, reply: Reply) -> mlua::Result<Value> {
    let list = |all: Vec<Reply>| {
        lua.create_sequence_from(
            all.into_iter().map(|it| to_lua(lua, it)).collect::<Result<Vec<_>, _>>()?,
        )
    };
    Ok(match reply {
        Reply::Status(text) => Value::Table(lua.create_table_from([("ok", &*text)])?),
        Reply::Error(text) => Value::Table(lua.create_table_from([("err", &*text)])?),
        Reply::Integer(number) => Value::Number(number as f64),
        Reply::Double(number) => Value::Number(number),
        Reply::Bulk(bytes) => Value::String(lua.create_string(bytes)?),
        Reply::Text(text) => Value::String(lua.create_string(text)?),
        Reply::Null | Reply::NullArray => Value::Boolean(false),
        Reply::Array(all) | Reply::Set(all) => Value::Table(list(all)?),
        Reply::Map(pairs) => {
            Value::Table(list(pairs.into_iter().flat_map(<[Reply; 2]>::from).collect())?)
        }
    })
}

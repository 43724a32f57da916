//! `cjson.encode` and `cjson.decode`.

use mlua::{Error, Lua, Value};
use serde_json::Value as Json;

use super::values::Budget;

/// A tree of JSON takes up to so many times the memory of its text.
const EXPANSION: usize = 16;

pub fn encode(value: Value, mut budget: Budget) -> mlua::Result<String> {
    to_json(value, &mut budget).map(|it| it.to_string()).map_err(Error::runtime)
}

fn to_json(value: Value, budget: &mut Budget) -> Result<Json, &'static str> {
    budget.spend(value, |budget, value| match value {
        Value::Nil | Value::LightUserData(_) => Ok(Json::Null),
        Value::Boolean(it) => Ok(it.into()),
        Value::Integer(it) => Ok(it.into()),
        Value::Number(it) if it.is_finite() => Ok(it.into()),
        Value::String(it) => {
            Ok((*it.to_str().or(Err("cjson takes only strings in UTF-8"))?).into())
        }
        Value::Table(it)
            if it.raw_len() > 0 && it.pairs::<Value, Value>().count() == it.raw_len() =>
        {
            it.sequence_values().flatten().map(|it| to_json(it, budget)).collect()
        }
        Value::Table(it) => {
            let field = |(name, value)| {
                let name = match to_json(name, budget)? {
                    Json::String(name) => name,
                    Json::Number(number) => number.to_string(),
                    _ => return Err("Cannot serialise table: a key must be a number or a string"),
                };
                Ok((name, to_json(value, budget)?))
            };
            it.pairs().flatten().map(field).collect()
        }
        _ => Err("Cannot serialise that value"),
    })
}

pub fn decode(lua: &Lua, text: &[u8], most_bytes: usize) -> mlua::Result<Value> {
    if text.len() > most_bytes / EXPANSION {
        return Err(Error::runtime("the JSON is too long for the script's memory"));
    }
    from_json(lua, serde_json::from_slice(text).map_err(Error::runtime)?)
}

fn from_json(lua: &Lua, json: Json) -> mlua::Result<Value> {
    Ok(match json {
        Json::Null => Value::NULL,
        Json::Bool(it) => Value::Boolean(it),
        Json::Number(it) => Value::Number(it.as_f64().unwrap_or(f64::NAN)),
        Json::String(it) => Value::String(lua.create_string(it)?),
        Json::Array(all) => {
            let table = lua.create_table()?;
            all.into_iter().try_for_each(|it| table.raw_push(from_json(lua, it)?))?;
            Value::Table(table)
        }
        Json::Object(all) => {
            let table = lua.create_table()?;
            all.into_iter().try_for_each(|(name, it)| table.raw_set(name, from_json(lua, it)?))?;
            Value::Table(table)
        }
    })
}

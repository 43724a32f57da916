//! A client's settings. They are the flags of `kv`, so that their names and values agree.

use clap::Parser;
use kv_client::{Client, Options, Token};

use crate::status::{FARKV_SETTING, Failure};

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Settings {
    #[command(flatten)]
    store: flags::Store,
    #[arg(long)]
    token: Option<String>,
    #[arg(long)]
    lanes: Option<usize>,
    #[arg(long, value_parser = |it: &str| flags::size(it).map(|it| it.0 as usize))]
    cache_bytes: Option<usize>,
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    fail_fast: Option<bool>,
}

/// Each setting is `NAME=VALUE`.
pub fn connect(address: Option<&str>, settings: &[&str]) -> Result<Client, Failure> {
    let refused = |why: &str| Failure(FARKV_SETTING, why.to_owned());
    let flag = |setting: &&str| {
        let (name, value) =
            setting.split_once('=').ok_or_else(|| refused("a setting is NAME=VALUE"))?;
        match name.trim() {
            "server" => Err(refused("the server is no setting; give it as the address")),
            name => Ok(format!("--{}={value}", name.replace('_', "-"))),
        }
    };
    let flags = settings.iter().map(flag).collect::<Result<Vec<_>, Failure>>()?;
    let it = Settings::try_parse_from(flags).map_err(|error| {
        refused(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })?;
    let token = it
        .token
        .map(|it| it.parse::<Token>())
        .transpose()
        .map_err(|it| refused(&it.to_string()))?;
    let options = token.into_iter().fold(it.store.options(), Options::token);
    let options = it.lanes.into_iter().fold(options, Options::lanes);
    let options = it.cache_bytes.into_iter().fold(options, Options::cache_bytes);
    let options = it.fail_fast.into_iter().fold(options, Options::fail_fast);
    Ok(Client::connect_with(address.map_or_else(|| it.store.address(), str::to_owned), options)?)
}

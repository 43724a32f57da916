//! Writes the programs' manual pages and shell completions into a folder, from their flags.

use std::{env, fs, io, path::PathBuf};

use clap_complete::Shell;

fn main() -> io::Result<()> {
    let usage = || io::Error::other("usage: manuals FOLDER");
    let root = PathBuf::from(env::args_os().nth(1).ok_or_else(usage)?);
    let folder = |name: &str| fs::create_dir_all(root.join(name)).map(|()| root.join(name));
    for mut command in [
        kv_cli::command(),
        kv_gateway::command(),
        kv_server::program::command(),
        ycsb::cli::command(),
    ] {
        clap_mangen::generate_to(command.clone(), folder("man")?)?;
        let name = command.get_name().to_owned();
        for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
            clap_complete::generate_to(shell, &mut command, &name, folder(&shell.to_string())?)?;
        }
    }
    Ok(())
}

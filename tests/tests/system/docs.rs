//! The pages' commands and links. Their Rust runs as doctests, and their Python under pytest.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use farkv_tests::harness::{Node, programs};
use kv_client::Transport;

use crate::{Ended, MIB};

fn pages() -> Result<Vec<(PathBuf, String)>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut paths =
        Vec::from(["README.md", "CHANGELOG.md", "bench-results/README.md"].map(|it| root.join(it)));
    for entry in fs::read_dir(root.join("docs"))? {
        paths.push(entry?.path());
    }
    paths.into_iter().map(|path| Ok((path.clone(), fs::read_to_string(path)?))).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |it| it.strip_prefix(language)?.strip_prefix('\n'))
}

/// Each block has an empty node and an empty folder.
#[test]
fn each_console_block_prints_what_it_shows() -> Result<()> {
    let mut count = 0;
    for (path, page) in pages()? {
        for block in blocks(&page, "console") {
            let (node, folder) = (Node::start(Transport::Tcp, 8 * MIB)?, tempfile::tempdir()?);
            symlink(programs::soak_path(), folder.path().join("kv"))?;
            for step in format!("\n{block}").split("\n$ ").skip(1) {
                let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
                let mut shell = Command::new("bash");
                shell.args(["-eo", "pipefail", "-c", line]).current_dir(&folder);
                shell.env("PATH", format!("{}:{}", folder.path().display(), env::var("PATH")?));
                let ended = Ended::of(shell.env("FARKV_SERVER", &node.target.address));
                let is_right =
                    ended.status == Some(0) && ended.text().trim_end() == shown.trim_end();
                assert!(is_right, "{path:?}: {line} printed {:?}: {ended:?}", ended.text());
            }
            count += 1;
        }
    }
    assert!(count >= 4, "only {count} blocks were found");
    Ok(())
}

/// These name other hosts or need a device, so they are only parsed.
#[test]
fn each_command_of_a_shell_block_is_one_that_its_program_takes() -> Result<()> {
    let mut count = 0;
    for (path, page) in pages()? {
        for line in blocks(&page.replace("\\\n", ""), "sh").flat_map(str::lines) {
            let words = shlex::split(line).with_context(|| format!("{path:?}: {line}"))?;
            for words in words.split(|it| ["|", "&", "&&", ">"].contains(&it.as_str())) {
                let words: Vec<_> = words.iter().skip_while(|it| it.contains('=')).collect();
                let program = match words.first().and_then(|it| it.rsplit('/').next()) {
                    Some("kv") => kv_cli::command(),
                    Some("kv-server") => kv_server::program::command(),
                    Some("kv-gateway") => kv_gateway::command(),
                    Some("ycsb") => ycsb::cli::command(),
                    _ => continue,
                };
                let parsed =
                    program.try_get_matches_from(words.iter().map(|it| ycsb::respell(it.into())));
                parsed.with_context(|| format!("{path:?}: {line}"))?;
                count += 1;
            }
        }
    }
    assert!(count >= 20, "only {count} commands were found");
    Ok(())
}

#[test]
fn each_link_within_the_project_leads_somewhere() -> Result<()> {
    let anchor = |heading: &str| {
        let kept = |it: &char| it.is_alphanumeric() || " -_".contains(*it);
        heading.chars().filter(kept).collect::<String>().trim().to_lowercase().replace(' ', "-")
    };
    for (path, page) in pages()? {
        let links = page.split("](").skip(1).filter_map(|it| it.split(')').next());
        for link in links.filter(|it| !it.starts_with("https://")) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(target.exists(), "{path:?}: {link}");
            if !part.is_empty() {
                let text = fs::read_to_string(target)?;
                let mut headings = text.lines().filter(|it| it.starts_with('#'));
                assert!(headings.any(|it| anchor(it) == part), "{path:?}: {link}");
            }
        }
    }
    Ok(())
}

//! The commands that write and load snapshots.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Seek, Write},
    ops::ControlFlow,
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kv_client::snapshot::{self, Replacement, Summary};

use crate::{Status, arguments::NodeFlags, complain};

const STEPS: u64 = 10_000;

/// It shows only on a terminal.
fn bar(doing: &'static str, length: Option<u64>) -> ProgressBar {
    let template =
        if length.is_some() { "{msg} {wide_bar} {percent}% {eta}" } else { "{msg} {bytes}" };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

pub fn dump(node: &NodeFlags, path: &Path, out: &mut impl Write) -> Result<Status> {
    let is_pipe = path == Path::new("-");
    ensure!(
        !(is_pipe && io::stdout().is_terminal()),
        "a snapshot is not for a terminal; name a file"
    );
    let client = node.connect()?;
    let write = |out: &mut dyn Write| {
        let bar = bar("dumping", Some(STEPS));
        client.dump(out, |done| {
            bar.set_position((done * STEPS as f64) as u64);
            ControlFlow::Continue(())
        })
    };
    let mut write_out = || -> Result<Summary, snapshot::Error> {
        if is_pipe {
            return write(out);
        } else if fs::metadata(path).is_ok_and(|it| !it.is_file()) {
            return write(&mut File::options().write(true).open(path)?);
        }
        let mut file = Replacement::create(path)?;
        let summary = write(&mut file)?;
        Ok(file.commit().map(|()| summary)?)
    };
    // A reader that has gone has no snapshot, so that is an error here.
    let summary = write_out().map_err(|error| anyhow!("cannot dump to {path:?}: {error}"))?;
    complain(format_args!("dumped {} keys, {}", summary.keys, ByteSize(summary.bytes)));
    if summary.corrupt_keys == 0 {
        return Ok(Status::Done);
    }
    complain(format_args!(
        "{} corrupt keys are left out; `kv check` names them",
        summary.corrupt_keys
    ));
    Ok(Status::No)
}

pub fn restore(node: &NodeFlags, path: &Path, salvages: bool) -> Result<Status> {
    let client = node.connect()?;
    let load = || -> Result<Summary> {
        let mut file = match path == Path::new("-") {
            true => File::from(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?),
            false => File::open(path)?,
        };
        ensure!(!file.is_terminal(), "a snapshot does not come from a terminal");
        let mut length = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        if !salvages {
            let checking = bar("checking", length);
            if length.is_some() {
                let start = file.stream_position()?;
                snapshot::verify(checking.wrap_read(&file))?;
                file.seek(io::SeekFrom::Start(start))?;
            } else {
                let mut copy = tempfile::tempfile().context(Copying::ADVICE)?;
                length = Some(snapshot::verify(checking.wrap_read(Copying(&file, &copy)))?.bytes);
                copy.rewind()?;
                file = copy;
            }
        }
        Ok(client.restore_unchecked(bar("loading", length).wrap_read(file))?)
    };
    let summary = load().with_context(|| format!("cannot restore {path:?}"))?;
    complain(format_args!(
        "restored {} keys; {} more had expired",
        summary.keys, summary.expired_keys
    ));
    Ok(Status::Done)
}

/// A pipe can be read only once, and must be checked to its end before any of it is loaded.
struct Copying<'a>(&'a File, &'a File);

impl Copying<'_> {
    const ADVICE: &'static str = "cannot keep a copy of the pipe; set TMPDIR to a folder with room";
}

impl Read for Copying<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.read(buffer)?;
        let failed = |error| io::Error::other(format!("{}: {error}", Self::ADVICE));
        self.1.write_all(&buffer[..bytes]).map_err(failed).map(|()| bytes)
    }
}

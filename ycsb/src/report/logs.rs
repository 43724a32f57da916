//! `hdrhistogram.fileoutput`: an HdrHistogram interval log for each section, in nanoseconds.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::File,
    io::Write,
    ops::Range,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use hdrhistogram::serialization::{V2DeflateSerializer, interval_log::IntervalLogWriterBuilder};

use crate::measure::Timings;

pub struct HistogramLogs {
    prefix: String,
    start: SystemTime,
    files: HashMap<String, File>,
}

impl HistogramLogs {
    pub fn new(prefix: &str) -> Result<Self> {
        let directory = Path::new(&format!("{prefix}READ")).with_file_name(".");
        ensure!(directory.is_dir(), "hdrhistogram.output.path={prefix:?}: no such directory");
        Ok(Self { prefix: prefix.into(), start: SystemTime::now(), files: HashMap::new() })
    }

    /// Adds an interval to the log of section `name`.
    pub fn append(&mut self, name: String, timings: &Timings, span: Range<Duration>) -> Result<()> {
        let path = format!("{}{name}.hdr", self.prefix);
        let context = || format!("cannot write the histogram log {path:?}");
        let mut builder = IntervalLogWriterBuilder::new();
        let file = match self.files.entry(name) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(new) => {
                builder.with_start_time(self.start).with_base_time(self.start);
                new.insert(File::create(&path).with_context(context)?)
            }
        };
        let (mut lines, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let length = span.end.saturating_sub(span.start);
        let mut log = builder.begin_log_with(&mut lines, &mut serializer)?;
        log.write_histogram(&timings.histogram, span.start, length, None).with_context(context)?;
        file.write_all(&lines).with_context(context)
    }
}

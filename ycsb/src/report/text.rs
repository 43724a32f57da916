//! The original's text report: lines of `[SECTION], Measure, value`.

use std::fmt::{self, Display, Formatter};

use super::{Report, Section, plain};

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        // Whole, as scripts written for the original expect.
        writeln!(out, "[OVERALL], RunTime(ms), {:.0}", self.run_time_ms.ceil())?;
        writeln!(out, "[OVERALL], Throughput(ops/sec), {:.2}", self.throughput)?;
        writeln!(out, "[OVERALL], Transport, {}", plain(&self.transport))?;
        if let Some(ms) = self.server_cpu_ms {
            writeln!(out, "[OVERALL], ServerCpu(ms), {ms:.3}")?;
        }
        if let Some(cost) = self.cleaning.filter(|it| it.verbs > 0) {
            for (measure, total) in [("Verbs", cost.verbs), ("Bytes", cost.bytes)] {
                let each = total as f64 / self.operations as f64;
                writeln!(out, "[OVERALL], Cleaning{measure}PerOp, {each:.3}")?;
            }
        }
        self.sections.iter().try_for_each(|(name, section)| write(out, &plain(name), section))
    }
}

fn write(out: &mut Formatter, name: &str, section: &Section) -> fmt::Result {
    if let Some(latency) = &section.latency {
        writeln!(out, "[{name}], Operations, {}", latency.operations)?;
        writeln!(out, "[{name}], AverageLatency(us), {:.3}", latency.average_us)?;
        writeln!(out, "[{name}], MinLatency(us), {:.3}", latency.min_us)?;
        writeln!(out, "[{name}], MaxLatency(us), {:.3}", latency.max_us)?;
        for &(percentile, us) in &latency.percentiles_us {
            writeln!(out, "[{name}], {}PercentileLatency(us), {us:.3}", ordinal(percentile))?;
        }
    }
    for (status, count) in &section.returns {
        writeln!(out, "[{name}], Return={}, {count}", plain(status))?;
    }
    if let Some(cost) = section.cost {
        let operations: f64 = section.returns.values().map(|&count| count as f64).sum();
        for (measure, total) in
            [("RoundTrips", cost.round_trips), ("Verbs", cost.verbs), ("Bytes", cost.bytes)]
        {
            writeln!(out, "[{name}], {measure}PerOp, {:.3}", total as f64 / operations)?;
        }
    }
    Ok(())
}

fn ordinal(percentile: f64) -> String {
    let whole = percentile as u64;
    let suffix = match (whole % 10, whole / 10) {
        _ if percentile.fract() != 0.0 => "",
        (_, 1) => "th",
        (1, _) => "st",
        (2, _) => "nd",
        (3, _) => "rd",
        _ => "th",
    };
    format!("{percentile}{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_percentiles_have_a_suffix() {
        let names = [1.0, 12.0, 22.0, 53.0, 99.0, 99.9, 100.0].map(ordinal);
        assert_eq!(names, ["1st", "12th", "22nd", "53rd", "99th", "99.9", "100th"]);
    }
}

//! A line of CSV for every request, so that latencies can be set beside other events.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use ringkv_client::Timestamp;

pub(crate) struct Trace(io::Result<BufWriter<File>>);

impl Trace {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let mut file = BufWriter::new(File::create(path)?);
        writeln!(file, "due_us,latency_us,ok,in_freeze")?;
        Ok(Self(Ok(file)))
    }

    /// The first error ends the trace, and is kept for [`Trace::finish`].
    pub(crate) fn record(
        &mut self,
        end: Timestamp,
        latency: Duration,
        is_ok: bool,
        in_freeze: bool,
    ) {
        let (due, micros) = (end.earlier_by(latency), latency.as_micros());
        if let Ok(file) = &mut self.0
            && let Err(error) =
                writeln!(file, "{due},{micros},{},{}", u8::from(is_ok), u8::from(in_freeze))
        {
            self.0 = Err(error);
        }
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.0?.flush()
    }
}

//! Shows on standard error how a long command is getting on.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ringkv_client::blocking::Client;

use crate::output;

const SPINNER_INTERVAL: Duration = Duration::from_millis(100);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// Where standard error is no terminal, progress is a line at every so many looks.
const LOOKS_PER_LINE: u32 = 10;

pub(crate) fn with_progress<T>(
    client: &Client,
    doing: &str,
    work: impl FnOnce(&Client) -> T,
    look: fn(&Client) -> Option<String>,
) -> T {
    let style = ProgressStyle::with_template("{spinner} {prefix} ({elapsed}) {msg}");
    let spinner = &ProgressBar::new_spinner().with_prefix(doing.to_owned());
    spinner.set_style(style.expect("the template is valid"));
    spinner.enable_steady_tick(SPINNER_INTERVAL);
    let (working, finished) = mpsc::channel::<()>();
    let result = std::thread::scope(|scope| {
        scope.spawn(move || {
            let is_due = |_: &u32| {
                finished.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout)
            };
            for (count, progress) in
                (1..).take_while(is_due).filter_map(|n| Some((n, look(client)?)))
            {
                if spinner.is_hidden() && count % LOOKS_PER_LINE == 0 {
                    output::note(format_args!("{doing}: {progress}"));
                }
                spinner.set_message(progress);
            }
        });
        let _working = working;
        work(client)
    });
    spinner.finish_and_clear();
    result
}

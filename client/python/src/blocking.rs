//! The blocking driver: the Rust client, with the GIL released while it waits.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use ringkv_client::blocking::Client;

use crate::errors::{InvalidError, exception};
use crate::fork::{ForkGuard, ProcessLocal};
use crate::request::Request;
use crate::settings::Settings;

#[pyclass(frozen, module = "ringkv._native")]
pub(crate) struct Blocking {
    settings: Py<Settings>,
    /// `None` once closed. It is locked only under the GIL and around no Python code, so no thread
    /// holds it at a fork.
    client: Mutex<Option<ProcessLocal<Client>>>,
}

#[pymethods]
impl Blocking {
    #[new]
    fn new(settings: Py<Settings>) -> PyResult<Self> {
        let client = Mutex::new(Some(open(settings.get())?));
        Ok(Self { settings, client })
    }

    fn call(&self, py: Python<'_>, mut request: Py<Request>) -> PyResult<Py<PyAny>> {
        loop {
            let result = self.run(py, request.get())?;
            match result.cast_bound::<Request>(py) {
                Ok(next) => request = next.clone().unbind(),
                Err(_) => return Ok(result),
            }
        }
    }

    /// Calls that are under way keep the connections until they end.
    fn close(&self) {
        *self.lock() = None;
    }
}

impl Blocking {
    fn run(&self, py: Python<'_>, request: &Request) -> PyResult<Py<PyAny>> {
        let (client, mut signal) = (self.client_for(request)?, None);
        let uses_tls = self.settings.get().options.credentials.uses_tls();
        let new_guard = |py: Python<'_>| uses_tls.then(|| ForkGuard::new(py));
        let mut guard = new_guard(py);
        let results = py.detach(|| {
            let keep_waiting = || {
                // A thread that forks has the GIL, and is waiting for this guard.
                guard = None;
                Python::try_attach(|py| {
                    signal = py.check_signals().err();
                    guard = new_guard(py);
                });
                signal.is_none()
            };
            let results = request.with_parts(|parts| client.run_all_while(parts, keep_waiting));
            drop(guard);
            results
        });
        request.conclude(py, results.ok_or_else(|| signal.expect("it ended the wait"))?)
    }

    fn client_for(&self, request: &Request) -> PyResult<Client> {
        let (settings, mut guard) = (self.settings.get(), self.lock());
        let local = guard.as_mut().ok_or_else(|| InvalidError::new_err("the client is closed"))?;
        loop {
            match local.get() {
                Some(client) => return Ok(client.with_timeout(settings.timeout_of(request))),
                None => *local = open(settings)?,
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<ProcessLocal<Client>>> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn open(settings: &Settings) -> PyResult<ProcessLocal<Client>> {
    let client = Client::with_options(&settings.addresses, settings.options.clone());
    client.map(ProcessLocal::new).map_err(exception)
}

//! Where a cluster is and how to reach it.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use ringkv_client::core::TIMEOUT_DEFAULT;
use ringkv_client::{ConnectOptions, Credentials, system};

use crate::arguments::{Value, bad_value, duration, parsed, text};
use crate::errors::{exception, wrong_type};
use crate::request::Request;

/// Names are resolved and files read once, so that connecting again, after a fork or on another
/// event loop, needs neither.
#[pyclass(frozen, module = "ringkv._native")]
pub(crate) struct Settings {
    /// Numeric, and separated by commas.
    #[pyo3(get)]
    pub(crate) addresses: String,
    pub(crate) options: ConnectOptions,
    timeout: Duration,
}

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (addr, *, token=None, token_file=None, ca_file=None, datacenter=None, timeout=None))]
    fn new(
        addr: &Value<'_>,
        token: Option<&Value<'_>>,
        token_file: Option<&Value<'_>>,
        ca_file: Option<&Value<'_>>,
        datacenter: Option<&Value<'_>>,
        timeout: Option<&Value<'_>>,
    ) -> PyResult<Self> {
        let (token_file, ca_file) = (path("token_file", token_file)?, path("ca_file", ca_file)?);
        let credentials = match token {
            Some(_) if token_file.is_some() => {
                return Err(bad_value("token", "give either it or token_file"));
            }
            Some(token) => Credentials::with_token(&text("token", token)?, ca_file.as_deref()),
            None => Credentials::load(token_file.as_deref(), ca_file.as_deref()),
        };
        let options = ConnectOptions {
            datacenter: datacenter.map(|name| parsed("datacenter", name)).transpose()?,
            credentials: credentials.map_err(exception)?,
        };
        let timeout = timeout.map_or(Ok(TIMEOUT_DEFAULT), |it| duration("timeout", it))?;
        let names = text("addr", addr)?;
        let seeds = addr.py().detach(|| system::resolve(&names)).map_err(exception)?;
        let addresses = Vec::from_iter(seeds.iter().map(ToString::to_string)).join(",");
        Ok(Self { addresses, options, timeout })
    }
}

impl Settings {
    pub(crate) fn timeout_of(&self, request: &Request) -> Duration {
        request.timeout().unwrap_or(self.timeout)
    }
}

fn path(name: &str, value: Option<&Value<'_>>) -> PyResult<Option<PathBuf>> {
    value.map(|value| value.extract().map_err(|_| wrong_type(name, "a path", value))).transpose()
}

//! `ringkv._native`, which the Python package beside it wraps.
//!
//! A call's arguments become a [`request::Request`], one of the two drivers runs it on the client's
//! core, and the request turns the core's outputs into Python's values. So the blocking and the
//! asyncio API share everything but the waiting.

mod arguments;
mod blocking;
mod channel;
mod errors;
mod fork;
mod options;
mod request;
mod results;
mod settings;
mod tuple;

/// The GIL is what keeps `os.fork` out of the drivers' own short locks.
#[pyo3::pymodule(name = "_native", gil_used = true)]
mod native {
    #[pymodule_export]
    use crate::{
        blocking::Blocking,
        channel::Channel,
        request::Request,
        results::{Receipt, Row, Table},
        settings::Settings,
        tuple::{Parts, Tuple},
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        Ok(crate::fork::ForkGuard::install()?)
    }
}

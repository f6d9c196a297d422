//! Choosing a CPU for a core, so that nodes that share a machine do not pile onto one.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use core_affinity::CoreId;

/// How many CPUs this process can keep busy, given its affinity mask and its cgroup's quota.
pub fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A CPU that no other ringkv core in this network namespace is pinned to.
pub struct CpuClaim {
    cpu: CoreId,
    /// An abstract socket name has one owner, and is freed however its process ends.
    _name: UnixDatagram,
}

impl CpuClaim {
    /// `None` when every allowed CPU is claimed, or when a quota shows that they are shared.
    pub fn next() -> Option<Self> {
        let allowed = core_affinity::get_core_ids().filter(|cpus| cpus.len() <= usable_cpus())?;
        allowed.into_iter().find_map(|cpu| {
            let name = SocketAddr::from_abstract_name(format!("ringkv-cpu-{}", cpu.id)).ok()?;
            Some(Self { cpu, _name: UnixDatagram::bind_addr(&name).ok()? })
        })
    }

    pub(crate) fn pin_this_thread(&self) {
        if !core_affinity::set_for_current(self.cpu) {
            tracing::warn!("could not pin a thread to CPU {}; it runs unpinned", self.cpu.id);
        }
    }
}

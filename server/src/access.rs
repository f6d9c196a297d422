//! Who a caller is, and what it may do. Both protocols ask here, for every request.

use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::{Cluster, TableId};

use crate::transport::{Bearer, Identity};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Need {
    /// The cluster's members and tables, which a client routes by.
    Topology,
    Read(TableId),
    Write(TableId),
    Admin,
}

/// On a node that is not secure everyone is the admin. The error is for users.
pub(crate) fn identify(
    identity: &Identity,
    cluster: &Cluster,
    token: Option<&str>,
) -> Result<Bearer, String> {
    if !identity.is_secure() {
        return Ok(Bearer::Admin);
    }
    let token = token.ok_or("this node needs a token; give --token-file or RINGKV_TOKEN, or over HTTP `Authorization: Bearer`")?;
    let bearer = identity
        .secret
        .bearer_of(token)
        .ok_or("this token is not one of this cluster's; check that it is whole")?;
    permit(bearer, cluster, Need::Topology).map(|()| bearer).map_err(|failure| failure.message)
}

#[inline]
pub(crate) fn permit(bearer: Bearer, cluster: &Cluster, need: Need) -> Result<(), Failure> {
    let Bearer::Client(id) = bearer else { return Ok(()) };
    let objection = match (cluster.grant(id), need) {
        (None, _) => "this token has been revoked; ask for a new one",
        (_, Need::Admin) => {
            "this needs the admin token, which is admin.token in a node's directory"
        }
        (Some(grant), Need::Read(table) | Need::Write(table))
            if grant.table.is_some_and(|own| own != table) =>
        {
            "this token is for another table"
        }
        (Some(grant), Need::Write(_)) if grant.is_read_only => "this token is read-only",
        _ => return Ok(()),
    };
    Err(Failure::new(FailureKind::Forbidden, objection))
}

//! What the simulator can hold of security. `server/tests/e2e/security.rs` has the rest.

use ringkv_env::PlantedBug;
use ringkv_server::Security;
use ringkv_sim::Probe;
use ringkv_wire::message::{Admin, Answer, FailureKind, Operation};
use ringkv_wire::{Grant, GrantId};

use crate::*;

/// No simulated machine is on loopback.
async fn greet_a_node_with_default_settings(bed: &Testbed<'_>) -> Result<(), String> {
    let nodes = bed.form_with(1, |config| config.listen.security = Security::default()).await;
    Probe::open(&bed.world.add_machine().core(), nodes[0].address()).await.map(drop)
}

#[test]
fn a_node_beyond_loopback_refuses_plain_text() {
    scenario(1, async |bed| {
        assert_says(greet_a_node_with_default_settings(bed).await, "needs TLS")
    });
}

#[test]
fn a_node_that_stays_in_plain_text_is_caught() {
    scenario(1, async |bed| {
        bed.world.plant(PlantedBug::PlaintextByDefault);
        assert_eq!(greet_a_node_with_default_settings(bed).await, Ok(()));
    });
}

#[test]
fn a_token_is_not_called_revoked_while_a_node_may_still_take_it() {
    scenario(3, async |bed| {
        let ([a, _, c], _) = three_nodes(bed).await;
        let mut probe = bed.probe(&a).await;
        let mut administer =
            async |admin: Admin| probe.call(Operation::Admin(admin.into()), &[]).await.unwrap();
        let id = GrantId(7);
        let grant = Grant { id, name: None, is_read_only: false, table: None };
        let granted = administer(Admin::Grant(grant)).await;
        assert!(matches!(granted, Answer::Token(_)), "{granted:?}");
        bed.world.sleep(SECOND).await;
        isolate(bed, &c);
        for _ in 0..2 {
            let Answer::Failed(failure) = administer(Admin::Revoke(id)).await else { panic!() };
            assert_eq!(failure.kind, FailureKind::Unknown);
            assert!(failure.message.contains(&format!("{} could not be told", c.address())));
        }
        let lone = bed.probe(&c).await.call(Operation::Admin(Admin::Revoke(id).into()), &[]).await;
        assert!(matches!(lone, Ok(Answer::Failed(it)) if it.kind == FailureKind::Unavailable));
        bed.heal().await;
        let again = administer(Admin::Revoke(id)).await;
        assert!(matches!(again, Answer::Failed(it) if it.message.contains("there is no token")));
    });
}

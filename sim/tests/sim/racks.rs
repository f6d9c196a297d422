//! Replicas are spread over racks, and `status` knows which nodes can be spared.

use std::cell::Cell;

use crate::*;

fn rack(name: &str) -> Option<ringkv_wire::Name> {
    Some(name.parse().unwrap())
}

#[test]
fn every_key_keeps_its_quorum_when_a_whole_rack_is_lost() {
    scenario(5, async |bed| {
        let racks = Cell::new(0);
        let in_turn = |config: &mut ringkv_server::Config| {
            config.rack = rack(["a", "b", "c"][racks.replace(racks.get() + 1) % 3]);
        };
        let (nodes, client) = (bed.form_with(7, in_turn).await, bed.client());
        let keys = Vec::from_iter((0..50).map(|number| format!("key{number}")));
        for key in &keys {
            client.put(key, "old").await.unwrap();
        }
        let spare = async || {
            let status = client.status().await.unwrap();
            let can_stop =
                |node: &Node| status.nodes.iter().any(|it| it.id == node.id() && it.can_stop);
            Vec::from_iter(nodes.iter().map(can_stop))
        };
        assert_eq!(spare().await, [true; 7]);
        nodes[0].power_cut();
        bed.world.sleep(10 * SECOND).await;
        assert_eq!(spare().await, [true, false, false, true, false, false, true]);

        nodes.iter().step_by(3).for_each(Node::power_cut);
        for key in &keys {
            assert_holds(client.get(key).await, "old");
            client.put(key, "new").await.unwrap();
        }
    });
}

#[test]
fn a_member_keeps_its_rack_and_weight_and_all_nodes_have_a_rack_or_none() {
    scenario(3, async |bed| {
        let nodes = bed.form_with(2, |config| config.rack = rack("a")).await;
        let error = bed.add_node(Some(&nodes[0])).serve().await.unwrap_err();
        assert!(error.contains("--rack"), "{error}");

        let node = &nodes[1];
        node.stop().await;
        node.config().weight = Some("2".parse().unwrap());
        let error = node.serve().await.unwrap_err();
        assert!(error.contains("rack a and weight 1"), "{error}");
        node.config().weight = None;
        node.config().rack = None;
        node.serve().await.unwrap();
    });
}

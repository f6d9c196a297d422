//! What a node takes of the machine's memory, with the allocator's share.

use ringkv_client::GetOptions;
use ringkv_client::blocking::Client;
use ringkv_client::core::Request;

use crate::harness::{Cluster, eventually};

const MEMORY_MIB: usize = 192;
const CALL_BYTES: usize = 512 << 10;

/// Rows of one size.
struct Rows {
    keys: Vec<String>,
    value: Vec<u8>,
}

impl Rows {
    fn calls(&self) -> impl Iterator<Item = &[String]> {
        self.keys.chunks(CALL_BYTES.div_ceil(self.value.len()))
    }

    fn write(&self, client: &Client) {
        for keys in self.calls() {
            let (value, options) = (&self.value[..], Default::default());
            let puts = keys.iter().map(|key| Request::Put { key: key.as_bytes(), value, options });
            client.run_all(&puts.collect::<Vec<_>>()).into_iter().for_each(|put| _ = put.unwrap());
        }
    }

    fn read(&self, client: &Client) {
        for keys in self.calls() {
            let found = client.get_many(keys, GetOptions::default()).unwrap();
            assert!(found.into_iter().all(|entry| entry.unwrap().value[..] == self.value));
        }
    }
}

#[test]
fn memory_keeps_to_its_limit_as_rows_grow_and_a_few_of_each_size_stay_in_use() {
    let cluster = Cluster::with_flags(&[1], &["--memory=192MiB"]);
    let (client, mut in_use) = (cluster.client(), Vec::new());
    for bytes in [1000, 2000, 4000, 8000, 20_000, 200_000, 2_000_000] {
        let count = (MEMORY_MIB << 20) / 3 / (bytes + 200);
        let keys = (0..count).map(|number| format!("{bytes}-{number}")).collect();
        let rows = Rows { keys, value: vec![b'v'; bytes] };
        rows.write(&client);
        for _ in 0..3 {
            rows.read(&client);
            in_use.iter().for_each(|rows: &Rows| rows.read(&client));
        }
        in_use.push(Rows { keys: rows.keys.into_iter().step_by(10).collect(), ..rows });
    }
    let node = &cluster.nodes[0];
    eventually("it is within its limit", || (node.memory_mib("VmRSS:") < MEMORY_MIB).then_some(()));
    let peak = node.memory_mib("VmHWM:");
    // The margin is for a busy machine, where the repacking may start late.
    assert!(peak <= MEMORY_MIB * 115 / 100, "{peak} MiB");
}

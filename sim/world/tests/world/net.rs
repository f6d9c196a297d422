use std::io::ErrorKind;
use std::time::Duration;

use ringkv_env::{Core, Listener, Net, Socket};
use ringkv_sim_world::{Machine, SimEnv, SimSocket, World};

use crate::{always, outcomes};

const PORT: u16 = 7400;
const LONG: Duration = Duration::from_secs(10);

pub(crate) struct Link {
    client: Machine,
    server: Machine,
    client_core: SimEnv,
    near: SimSocket,
    far: SimSocket,
}

impl Link {
    pub(crate) async fn new(world: &World) -> Self {
        let (client, server) = (world.add_machine(), world.add_machine());
        let listener = server.core().listen(server.address(PORT)).unwrap();
        let client_core = client.core();
        let near = client_core.connect(server.address(PORT)).await.unwrap();
        Self { client, server, client_core, near, far: listener.accept().await.unwrap() }
    }

    pub(crate) fn split(self) -> (SimSocket, SimSocket) {
        (self.near, self.far)
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Silence,
    Close,
    Error,
}

fn send(socket: &SimSocket, bytes: &[u8]) {
    socket.send(|queue| queue.extend_from_slice(bytes));
}

async fn receive_all(world: &World, socket: &SimSocket) -> (Vec<u8>, Ending) {
    let (clock, mut bytes) = (world.add_machine().core(), Vec::new());
    loop {
        match clock.before(clock.now() + LONG, socket.receive(&mut bytes)).await {
            None => return (bytes, Ending::Silence),
            Some(Ok(0)) => return (bytes, Ending::Close),
            Some(Err(_)) => return (bytes, Ending::Error),
            Some(Ok(_)) => {}
        }
    }
}

#[test]
fn a_receiver_that_does_not_read_pushes_back_and_then_gets_all_in_order() {
    let bytes: Vec<u8> = (0..100_000_u32).flat_map(u32::to_le_bytes).collect();
    always(async |world| {
        let link = Link::new(world).await;
        send(&link.near, &bytes);
        world.sleep(LONG).await;
        assert!((100_000..bytes.len()).contains(&link.near.unsent_bytes()));
        assert_eq!(link.client_core.unsent_bytes_total(), link.near.unsent_bytes());
        let close = async move { link.near.drained(0).await };
        let (_, (received, ending)) =
            futures_lite::future::zip(close, receive_all(world, &link.far)).await;
        assert!(received == bytes && ending == Ending::Close);
        assert_eq!(link.client_core.unsent_bytes_total(), 0);
    });
}

#[test]
fn bytes_arrive_in_any_segments() {
    let lengths = outcomes(async |world| {
        let (near, far) = Link::new(world).await.split();
        send(&near, b"abc");
        far.receive(&mut Vec::new()).await.unwrap()
    });
    assert_eq!(lengths, [1, 2, 3].into());
}

#[test]
fn a_port_takes_one_listener_and_refuses_connects_without_one() {
    always(async |world| {
        let link = Link::new(world).await;
        let address = link.server.address(PORT);
        let listener = link.server.core().listen(address).unwrap();
        assert_eq!(link.server.core().listen(address).err().unwrap().kind(), ErrorKind::AddrInUse);
        link.server.kill();
        let refusal = link.client_core.connect(address).await.err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        let _successor = link.server.core().listen(address).unwrap();
        drop(listener);
        assert!(link.client_core.connect(address).await.is_ok());
    });
}

#[test]
fn a_reset_or_a_kill_loses_a_suffix() {
    for kill in [false, true] {
        let received = outcomes(async |world| {
            let link = Link::new(world).await;
            send(&link.near, b"ab");
            link.near.drained(0).await;
            match kill {
                true => link.client.kill(),
                false => world.network().reset(&link.client, &link.server),
            }
            let (bytes, ending) = receive_all(world, &link.far).await;
            assert_eq!(ending, Ending::Error);
            bytes
        });
        assert_eq!(received, [b"".to_vec(), b"a".to_vec(), b"ab".to_vec()].into());
    }
}

#[test]
fn a_power_cut_is_noticed_only_by_sending_to_the_rebooted_machine() {
    always(async |world| {
        let link = Link::new(world).await;
        link.server.power_cut();
        link.server.core();
        assert_eq!(receive_all(world, &link.near).await.1, Ending::Silence);
        link.server.power_cut();
        send(&link.near, b"anyone?");
        assert_eq!(receive_all(world, &link.near).await.1, Ending::Silence);
        link.server.core();
        assert_eq!(receive_all(world, &link.near).await.1, Ending::Error);
    });
}

#[test]
fn a_stall_delivers_later_and_a_cut_never_does() {
    for (cut, later) in [(false, (b"x".to_vec(), Ending::Silence)), (true, (vec![], Ending::Error))]
    {
        always(async |world| {
            let link = Link::new(world).await;
            match cut {
                true => world.network().cut(&link.client, &link.server),
                false => world.network().stall(&link.client, &link.server),
            }
            send(&link.near, b"x");
            send(&link.far, b"y");
            assert_eq!(receive_all(world, &link.far).await, (vec![], Ending::Silence));
            assert_eq!(receive_all(world, &link.near).await, (b"y".to_vec(), Ending::Silence));
            let (core, address) = (&link.client_core, link.server.address(PORT));
            assert!(core.before(core.now() + LONG, core.connect(address)).await.is_none());
            world.network().heal(&link.client, &link.server);
            assert_eq!(receive_all(world, &link.far).await, later);
            assert_eq!(receive_all(world, &link.near).await.1, later.1);
        });
    }
}

#[test]
fn a_flip_changes_one_bit() {
    always(async |world| {
        let link = Link::new(world).await;
        world.network().flip_bit(&link.client, &link.server);
        send(&link.near, &[0; 50]);
        let (bytes, _) = receive_all(world, &link.far).await;
        assert_eq!(bytes.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1);
    });
}

#[test]
fn a_detached_socket_moves_with_its_bytes_and_closes_when_dropped() {
    always(async |world| {
        let link = Link::new(world).await;
        send(&link.near, b"hello");
        send(&link.far, b"welcome");
        let far = link.server.core().attach(link.far.detach().await.unwrap());
        assert_eq!(receive_all(world, &far).await, (b"hello".to_vec(), Ending::Silence));
        let detached = far.detach().await.unwrap();
        assert_eq!(receive_all(world, &link.near).await, (b"welcome".to_vec(), Ending::Silence));
        drop(detached);
        assert_eq!(receive_all(world, &link.near).await.1, Ending::Close);
    });
}

//! The runtime against the real kernel. A lost wake-up shows as a test that never ends.

use std::cell::Cell;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{poll_once, zip};
use ringkv_env::{AlignedBuf, BLOCK_BYTES, Class, Core, Disk, Durability, File};
use ringkv_env::{Listener, Net, Socket, Tasks};
use ringkv_runtime::{CoreThread, Runtime};

type TcpSocket = <Runtime as Net>::Socket;

fn on_a_core<T: Send + 'static, F: Future<Output = T> + 'static>(
    test: impl FnOnce(Runtime) -> F + Send + 'static,
) -> T {
    CoreThread::start("test", None, test).unwrap().join().unwrap()
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

async fn pair(env: &Runtime) -> (TcpSocket, TcpSocket) {
    let address = free_address();
    let listener = env.listen(address).unwrap();
    let (dialled, accepted) = zip(env.connect(address), listener.accept()).await;
    (dialled.unwrap(), accepted.unwrap())
}

async fn receive_exactly(socket: &TcpSocket, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < length {
        assert_ne!(socket.receive(&mut bytes).await.unwrap(), 0);
    }
    bytes
}

#[test]
fn a_stream_far_larger_than_every_buffer_arrives_whole() {
    on_a_core(async |env| {
        let (sender, receiver) = pair(&env).await;
        let sent: Vec<u8> = (0..40_000_000_u32).map(|at| (at % 251) as u8).collect();
        sender.send(|out| out.extend_from_slice(&sent));
        assert!(receive_exactly(&receiver, sent.len()).await == sent);
        sender.drained(0).await;
        assert_eq!(env.unsent_bytes_total(), 0);
    });
}

#[test]
fn a_receiver_that_stops_reading_holds_the_sender_back() {
    on_a_core(async |env| {
        let (sender, receiver) = pair(&env).await;
        assert!(poll_once(receiver.receive(&mut Vec::new())).await.is_none());
        sender.send(|out| out.resize(100 << 20, 7));
        let deadline = env.now() + Duration::from_millis(300);
        assert!(env.before(deadline, sender.drained(50 << 20)).await.is_none());

        drop(receiver);
        sender.drained(0).await;
        assert!(!matches!(sender.receive(&mut Vec::new()).await, Ok(1..)));
        assert_eq!(env.unsent_bytes_total(), 0);
    });
}

#[test]
fn more_busy_connections_than_receive_buffers_are_all_served() {
    on_a_core(async |env| {
        let mut pairs = Vec::new();
        for _ in 0..300 {
            let (sender, receiver) = pair(&env).await;
            assert!(poll_once(receiver.receive(&mut Vec::new())).await.is_none());
            pairs.push((sender, receiver));
        }
        for (index, (sender, _)) in pairs.iter().enumerate() {
            sender.send(|out| out.extend_from_slice(&index.to_le_bytes()));
        }
        for (index, (_, receiver)) in pairs.iter().enumerate() {
            assert_eq!(receive_exactly(receiver, 8).await, index.to_le_bytes());
        }
    });
}

#[test]
fn a_connection_moves_to_another_core_with_its_unread_bytes() {
    let (handover, handed) = async_channel::bounded(1);
    let other = CoreThread::start("other", None, async move |env: Runtime| {
        let socket = env.attach(env.cross_core(handed.recv()).await.unwrap());
        let bytes = receive_exactly(&socket, 5).await;
        socket.send(|out| out.extend(bytes.iter().rev()));
        socket.drained(0).await;
    });
    on_a_core(async move |env| {
        let (client, server) = pair(&env).await;
        assert!(poll_once(server.receive(&mut Vec::new())).await.is_none());
        client.send(|out| out.extend_from_slice(b"ear"));
        client.drained(0).await;
        assert!(handover.try_send(server.detach().await.unwrap()).is_ok());
        client.send(|out| out.extend_from_slice(b"ly"));
        assert_eq!(receive_exactly(&client, 5).await, b"ylrae");
    });
    other.unwrap().join().unwrap();
}

#[test]
fn a_port_has_one_listener_and_a_closed_one_refuses() {
    on_a_core(async |env| {
        let address = free_address();
        let listener = env.listen(address).unwrap();
        assert_eq!(env.listen(address).err().unwrap().kind(), ErrorKind::AddrInUse);
        drop(listener);
        assert_eq!(env.connect(address).await.err().unwrap().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn files_are_written_renamed_linked_and_read_back() {
    on_a_core(async |env| {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let dir = root.path().join("dir");
        env.create_dir(&dir).await.unwrap();
        env.create_dir(&dir).await.unwrap();
        let file = env.create(&dir.join("a")).await.unwrap();
        assert_eq!(
            env.create(&dir.join("a")).await.err().unwrap().kind(),
            ErrorKind::AlreadyExists
        );

        let mut block = AlignedBuf::default();
        block.extend_from_slice(&[9; BLOCK_BYTES]);
        file.allocate(2 * BLOCK_BYTES as u64).await.unwrap();
        file.write_at(BLOCK_BYTES as u64, block, Durability::Synced).await.1.unwrap();
        file.sync().await.unwrap();
        env.rename(&dir.join("a"), &dir.join("b")).await.unwrap();
        env.link(&dir.join("b"), &dir.join("c")).await.unwrap();
        env.remove(&dir.join("b")).await.unwrap();
        env.sync_dir(&dir).await.unwrap();
        assert_eq!(env.list(&dir).await.unwrap(), ["c"]);

        let file = env.open(&dir.join("c")).await.unwrap();
        assert!(poll_once(file.read_at(0, BLOCK_BYTES)).await.is_none());
        let read = file.read_at(0, 3 * BLOCK_BYTES).await.unwrap();
        assert!(*read == *[[0; BLOCK_BYTES], [9; BLOCK_BYTES]].concat());
        assert_eq!(file.size().await.unwrap(), 2 * BLOCK_BYTES as u64);
    });
}

#[test]
fn timers_never_fire_early() {
    on_a_core(async |env| {
        for micros in [0, 1, 50, 1_000, 20_000] {
            let deadline = env.now() + Duration::from_micros(micros);
            env.sleep_until(deadline).await;
            assert!(env.now() >= deadline);
        }
    });
}

/// The shape that parks glommio for good: busy queues that switch often, with idle gaps between.
#[test]
fn both_classes_keep_running_through_busy_and_idle_spells() {
    on_a_core(async |env| {
        let (client, server) = pair(&env).await;
        for _ in 0..20 {
            let (tasks, steps) = (Tasks::default(), Rc::new(Cell::new(0)));
            let (burner, group, counted) = (env.clone(), tasks.clone(), steps.clone());
            tasks.spawn(&env, Class::Background, async move {
                while !group.is_stopping() {
                    counted.set(counted.get() + 1);
                    burner.pace().await;
                }
            });
            for _ in 0..200 {
                client.send(|out| out.push(1));
                assert_eq!(receive_exactly(&server, 1).await, [1]);
            }
            while steps.get() < 10_000 {
                env.pace().await;
            }
            tasks.stop();
            tasks.join().await;
            env.sleep(Duration::from_millis(2)).await;
        }
    });
}

#[test]
fn a_chain_of_short_tasks_does_not_keep_io_waiting() {
    fn link(env: Runtime, links: Rc<Cell<u32>>) {
        env.clone().spawn(Class::Foreground, async move {
            env.pace().await;
            let start = env.now();
            while env.now() - start < Duration::from_micros(40) {}
            if links.replace(links.get() + 1) < 100 {
                link(env, links);
            }
        });
    }
    on_a_core(async |env| {
        let links = Rc::new(Cell::new(0));
        link(env.clone(), links.clone());
        env.give_way().await;
        assert!(links.get() <= 3, "{} tasks ran before the next turn of I/O", links.get());
    });
}

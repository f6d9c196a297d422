//! TCP on the private ring: listening and dialling here, byte streams in `sockets`.

mod pool;
mod socket;
mod sockets;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Listener, Net};
use socket2::{Domain, SockRef, TcpKeepalive, Type};

use self::socket::{Detached, TcpSocket};
pub(crate) use self::sockets::Sockets;
use crate::Runtime;

const BACKLOG: i32 = 4096;
/// After this much silence the kernel starts to probe, which frees connections whose host died.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(10);

pub struct Acceptor {
    runtime: Runtime,
    listener: Rc<TcpListener>,
}

fn nonblocking_socket(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl Runtime {
    fn adopt(&self, stream: TcpStream) -> io::Result<TcpSocket> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        let keepalive =
            TcpKeepalive::new().with_time(KEEPALIVE_AFTER).with_interval(KEEPALIVE_EVERY);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(self.attach(Detached { stream, unread: Vec::new() }))
    }
}

impl Net for Runtime {
    type Socket = TcpSocket;
    type Listener = Acceptor;
    type Detached = Detached;

    fn listen(&self, address: SocketAddr) -> io::Result<Acceptor> {
        let socket = nonblocking_socket(address)?;
        // Lets a restart bind at once. Unlike SO_REUSEPORT, it does not let two nodes share a port.
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(Acceptor { runtime: self.clone(), listener: Rc::new(socket.into()) })
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let socket = Rc::new(nonblocking_socket(address)?);
        // The port that the kernel picks may be one that a node on this machine is about to bind.
        socket.set_reuse_address(true)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => self.0.ring.ready(&socket, libc::POLLOUT).await?,
        }
        match socket.take_error()? {
            Some(error) => Err(error),
            None => self.adopt(Rc::into_inner(socket).expect("the poll has finished").into()),
        }
    }

    fn attach(&self, detached: Detached) -> TcpSocket {
        TcpSocket::new(self.clone(), detached)
    }

    fn unsent_bytes_total(&self) -> usize {
        self.0.sockets.unsent_bytes.get()
    }
}

impl Listener for Acceptor {
    type Socket = TcpSocket;

    async fn accept(&self) -> io::Result<TcpSocket> {
        loop {
            match self.listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.runtime.0.ring.ready(&self.listener, libc::POLLIN).await?;
                }
                accepted => return self.runtime.adopt(accepted?.0),
            }
        }
    }
}

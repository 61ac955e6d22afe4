//! A stand-in for xpumanager's exporter that can also misbehave, and a bare HTTP client.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::{PATIENCE, wait_until};

#[derive(Clone)]
pub enum Reply {
    Bytes(Arc<[u8]>),
    /// Sends these bytes, then nothing until the client gives up.
    Stall(&'static str),
    Reset,
    /// Sends a body with no stated length and no end.
    Endless,
}

impl Reply {
    pub fn status(status: u16, body: impl AsRef<[u8]>) -> Self {
        let head = format!(
            "HTTP/1.1 {status} X\r\nContent-Type: text/html\r\nContent-Length: {}\r\n\r\n",
            body.as_ref().len()
        );
        Self::Bytes([head.as_bytes(), body.as_ref()].concat().into())
    }

    pub fn ok(body: impl AsRef<[u8]>) -> Self {
        Self::status(200, body)
    }
}

#[derive(Default)]
struct State {
    /// The last one is repeated.
    replies: VecDeque<Reply>,
    requests: Vec<String>,
    tls: Option<Arc<ServerConfig>>,
}

pub struct Exporter {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Exporter {
    pub fn start(reply: Reply) -> Self {
        Self::on("127.0.0.1:0", reply)
    }

    pub fn on(address: &str, reply: Reply) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { replies: [reply].into(), ..State::default() }));
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(stream, &state));
            }
        });
        Self { port, state }
    }

    pub fn reply(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.lock().unwrap().replies = replies.into_iter().collect();
    }

    pub fn use_tls(&self, config: ServerConfig) {
        self.state.lock().unwrap().tls = Some(Arc::new(config));
    }

    /// Returns the head of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.clone()
    }

    #[track_caller]
    pub fn wait_for_more_requests(&self, more: usize) {
        let goal = self.requests().len() + more;
        wait_until(|| self.requests().len() >= goal);
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let tls = state.lock().unwrap().tls.clone();
    match tls {
        Some(config) => answer(&mut StreamOwned::new(ServerConnection::new(config).unwrap(), stream), state),
        None => answer(&mut stream, state),
    }
}

fn answer(stream: &mut (impl Read + Write), state: &Mutex<State>) -> io::Result<()> {
    // One byte at a time, up to the last newline. Closing with that unread resets the connection.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        head.extend(byte);
        if !head.starts_with(b"G") {
            return stream.write_all(b"HTTP/1.1 400 X\r\n\r\n");
        }
    }
    let reply = {
        let mut state = state.lock().unwrap();
        state.requests.push(String::from_utf8_lossy(&head).into_owned());
        if state.replies.len() > 1 { state.replies.pop_front().unwrap() } else { state.replies[0].clone() }
    };
    if !matches!(reply, Reply::Reset) {
        stream.read_exact(&mut [0])?;
    }
    match reply {
        Reply::Reset => {}
        Reply::Bytes(bytes) => stream.write_all(&bytes)?,
        Reply::Stall(start) => {
            stream.write_all(start.as_bytes())?;
            stream.read_to_end(&mut head)?;
        }
        Reply::Endless => {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            for _ in 0..1 << 14 {
                stream.write_all(&[b'x'; 1 << 16])?;
            }
        }
    }
    stream.flush()
}

/// Returns a loopback address on which nothing listens. Its IP address is random, since on 127.0.0.1 any other
/// test's connection could take the port before it is used.
pub fn free_address() -> String {
    let [a, b, c] = [(); 3].map(|()| fastrand::u8(1..255));
    TcpListener::bind(format!("127.{a}.{b}.{c}:0")).unwrap().local_addr().unwrap().to_string()
}

/// Returns the status and the body. The status is 0 if there is no answer.
pub fn get(address: &str, path: &str) -> (u16, String) {
    request(address, "GET", path, "").unwrap_or_default()
}

pub fn request(address: &str, method: &str, path: &str, body: &str) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let head = format!(
        "{method} {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let (mut reader, mut status, mut rest) = (BufReader::new(stream), String::new(), String::new());
    reader.read_line(&mut status)?;
    reader.read_to_string(&mut rest)?;
    let status = status.split(' ').nth(1).and_then(|code| code.parse().ok()).unwrap_or(0);
    Ok((status, rest.split_once("\r\n\r\n").unwrap_or_default().1.to_owned()))
}

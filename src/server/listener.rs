//! Accepts connections, and drops those that stall.

use super::refusal::Refusal;
use crate::error::{Error, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

/// The most connections at once. Each takes a socket and perhaps a file, and a process usually has 1,024 descriptors.
const CONNECTIONS_MAX: usize = 256;
const HEADER_BYTES_MAX: usize = 64 << 10;
/// The threads that read and write files for clients.
const FILE_THREADS_MAX: usize = 8;
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// Serves on this thread, until `is_over`.
pub fn serve(listener: std::net::TcpListener, router: Router, timeout: Duration, is_over: impl Fn() -> bool) -> Result {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(FILE_THREADS_MAX).build();
    let served = runtime.map_err(Error::no_thread)?.block_on(async {
        listener.set_nonblocking(true)?;
        let (listener, places) = (TcpListener::from_std(listener)?, Arc::new(Semaphore::new(CONNECTIONS_MAX)));
        while !is_over() {
            match tokio::time::timeout(CHECK_PERIOD, listener.accept()).await {
                Ok(Ok((stream, _))) => match places.clone().try_acquire_owned() {
                    Ok(place) => {
                        let connection = converse(stream, router.clone(), timeout);
                        tokio::spawn(async move {
                            connection.await;
                            drop(place);
                        });
                    }
                    Err(_) => turn_away(stream),
                },
                // The process may be out of descriptors for a moment.
                Ok(Err(_)) => tokio::time::sleep(CHECK_PERIOD).await,
                Err(_) => {}
            }
        }
        Ok(())
    });
    served.map_err(|cause: std::io::Error| Error::failed("the server cannot listen").caused_by(cause))
}

async fn converse(stream: TcpStream, router: Router, timeout: Duration) {
    _ = stream.set_nodelay(true);
    let mut stream = Box::pin(TimeoutStream::new(stream));
    stream.as_mut().set_write_timeout_pinned(Some(timeout));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(HEADER_BYTES_MAX);
    if http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router)).await.is_err() {
        return;
    }
    // A refused client may still be sending. Closing now would reset the connection before it reads why (RFC 9112,
    // section 9.6), so the rest is thrown away until it hangs up or the time is over.
    _ = tokio::time::timeout(timeout, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

fn turn_away(stream: TcpStream) {
    let body = Refusal::busy(format!("the server has {CONNECTIONS_MAX} connections already")).to_json().to_string();
    let head = "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nconnection: close";
    if let Ok(mut stream) = stream.into_std() {
        _ = stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes());
    }
}

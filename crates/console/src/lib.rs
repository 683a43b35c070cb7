//! The HTTP port: health checks. It knows nothing of storage.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sortie_host::{Host, Listener, PipeWriter, Stream, Task, Writer};

/// Says why the node is not ready, if it is not.
pub type Readiness = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// How long a connection may sit without sending a whole request.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// Past this many the oldest is closed, so idle connections cannot keep a health check out.
const MAX_CONNECTIONS: usize = 64;

/// Serves HTTP until the future is dropped.
pub async fn serve(host: Host, mut listener: Listener, readiness: Readiness) {
    let routes = Router::new().route("/health/live", get("live\n")).route("/health/ready", get(ready));
    let routes = routes.with_state(readiness);
    let mut connections: VecDeque<Task> = VecDeque::new();
    loop {
        match listener.accept().await {
            Ok(stream) => {
                connections.retain(|connection| !connection.is_finished());
                connections.push_back(host.spawn(converse(stream, routes.clone())));
                if connections.len() > MAX_CONNECTIONS {
                    connections.pop_front();
                    // Lets it close its socket.
                    tokio::task::yield_now().await;
                }
            }
            // Most likely the process is out of files, which takes a moment to pass.
            Err(_) => host.sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn converse(stream: Stream, routes: Router) {
    let writer: PipeWriter = match stream.writer {
        Writer::Tcp(tcp) => Box::new(tcp),
        Writer::Pipe(pipe) => pipe,
    };
    let io = TokioIo::new(tokio::io::join(stream.reader, writer));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
    // A client that goes away or talks nonsense is its own problem.
    _ = http.serve_connection(io, TowerToHyperService::new(routes)).await;
}

async fn ready(State(readiness): State<Readiness>) -> (StatusCode, String) {
    match readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n")),
    }
}

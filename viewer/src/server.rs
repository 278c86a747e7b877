//! Serves the page on loopback. No route names a file, so nothing but the site's dumps can be read.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use probe_compare::Error;

use crate::overview::Overview;
use crate::page::assemble;
use crate::site::{Part, Site};

/// Tried first, so that a forwarded port keeps working from one run to the next.
const USUAL_PORT: u16 = 7707;

pub struct Server {
    listener: TcpListener,
    pub port: u16,
    /// Starts every path. Other users of the machine can reach the port, and the dumps hold prompts.
    secret: String,
}

#[derive(serde::Deserialize)]
struct Index {
    #[serde(default)]
    index: String,
}

impl Server {
    pub fn bind(port: Option<u16>) -> io::Result<Self> {
        let on = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = port.map_or_else(|| on(USUAL_PORT).or_else(|_| on(0)), on)?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|cause| io::Error::other(cause.to_string()))?;
        Ok(Self {
            port: listener.local_addr()?.port(),
            listener,
            secret: format!("{:032x}", u128::from_le_bytes(secret)),
        })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.secret)
    }

    /// Calls `ready`, and then serves until the process ends. The outer result is for the dumps.
    pub fn run(self, site: Site, ready: impl FnOnce()) -> probe_compare::Result<io::Result<()>> {
        let mut overview = Overview::new(&site)?;
        // A step that was not compared, such as one after a fork, can still be read.
        for heat in &mut overview.heat {
            heat.steps.clone_from(&site.ranks(heat.rank)?[0].steps);
        }
        let page: Arc<str> = assemble(&overview, None).into();
        let routes = Router::new()
            .route(&format!("/{}/", self.secret), get(move || async move { Html(page.to_string()) }))
            .route(&format!("/{}/{{kind}}/{{rank}}/{{step}}/{{number}}", self.secret), get(part))
            .fallback((StatusCode::NOT_FOUND, "Open the address that `probe view` printed, with its whole path."))
            .layer(middleware::from_fn(guard))
            .with_state(Arc::new(site));
        let serve = async {
            self.listener.set_nonblocking(true)?;
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            ready();
            axum::serve(listener, routes).await
        };
        Ok(tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .and_then(|runtime| runtime.block_on(serve)))
    }
}

/// A page elsewhere can point its own name at 127.0.0.1, but then sends that name as Host. Any port will do, since
/// ssh may forward from another.
async fn guard(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    if !["127.0.0.1", "localhost", "[::1]"].iter().any(|own| own.eq_ignore_ascii_case(name)) {
        return (StatusCode::FORBIDDEN, "This server answers only as localhost.").into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn part(
    State(site): State<Arc<Site>>,
    Path((kind, rank, step, number)): Path<(String, u32, u64, usize)>,
    Query(Index { index }): Query<Index>,
) -> Response {
    let make = move || match &kind[..] {
        "table" => site.part(Part::Table, rank, step),
        "panels" => site.part(Part::Panels(number), rank, step),
        "picture" => site.part(Part::Picture(number), rank, step),
        "slice" => site.slice(rank, step, number, &index),
        _ => Err(Error::Request("there is no such part".into())),
    };
    match tokio::task::spawn_blocking(make).await {
        Ok(Ok(json)) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Ok(Err(Error::Request(message))) => (StatusCode::BAD_REQUEST, message).into_response(),
        Ok(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

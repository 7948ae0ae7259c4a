//! The routes, and what stands in front of all of them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use rorqual_chat::Codec;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{timeout, timeout_at};

use crate::api::{Api, Job, Step, Writer};
use crate::failure::{Failure, Result};
use crate::field::{self, Field};
use crate::metrics::{self, Metrics};
use crate::reply::{self, Reply};
use crate::{Access, Source};

/// As Anthropic's own limit. A million tokens of text take about 5 MiB.
pub const LARGEST_BODY: usize = 32 << 20;
/// MiB of bodies that may be on their way in at once. Each counts as one at least.
const INTAKE: usize = 512;
const SLOWEST_UPLOAD: Duration = Duration::from_secs(120);

/// For [`Service::patience`]: well under any client's or proxy's limit on a silent stream.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// One model, ready to be served.
pub struct Service {
    pub source: Arc<dyn Source>,
    pub codec: Arc<Codec>,
    /// What `/v1/models` calls it. Requests may call it anything.
    pub name: String,
    pub access: Access,
    /// The longest that a stream goes without an event.
    pub patience: Duration,
}

struct Server {
    service: Service,
    address: IpAddr,
    metrics: Metrics,
    intake: Arc<Semaphore>,
}

type Shared = State<Arc<Server>>;

/// The routes of a server that listens on `address`.
pub(crate) fn router(service: Service, address: IpAddr) -> Router {
    let server = Arc::new(Server {
        service,
        address,
        metrics: Metrics::default(),
        intake: Arc::new(Semaphore::new(INTAKE)),
    });
    let generation = |api| {
        post(async move |State(server): Shared, body: Body| {
            let response = generate(server, api, body).await;
            response.unwrap_or_else(|failure| failure.response(api))
        })
    };
    let unknown = |status, message| {
        move |request: Request| async move { Failure::new(status, message).response(dialect(&request)) }
    };
    Router::new()
        .route("/v1/chat/completions", generation(Api::Chat))
        .route("/v1/completions", generation(Api::Completions))
        .route("/v1/responses", generation(Api::Responses))
        .route("/v1/messages", generation(Api::Messages))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(describe_model))
        .route("/health", get(health))
        .route("/metrics", get(report))
        .fallback(unknown(
            StatusCode::NOT_FOUND,
            "there is no such endpoint; OpenAI's base URL ends with /v1, and Anthropic's does not",
        ))
        .method_not_allowed_fallback(unknown(
            StatusCode::METHOD_NOT_ALLOWED,
            "this endpoint takes another method; POST a request, or GET the models",
        ))
        .layer(from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

/// In whose words to refuse a request.
fn dialect(request: &Request) -> Api {
    let is_anthropic = request.headers().contains_key("anthropic-version");
    match is_anthropic || request.uri().path().starts_with("/v1/messages") {
        true => Api::Messages,
        false => Api::Chat,
    }
}

async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let (access, headers) = (&server.service.access, request.headers());
    let response = match access.check_sender(headers, server.address) {
        Err(failure) => failure.response(dialect(&request)),
        Ok(()) => admit(access, request, next).await,
    };
    let status = response.status();
    server.metrics.count_response(status.as_u16());
    // The message may quote the request, so only the client gets it.
    if !status.is_success() && status != StatusCode::NOT_FOUND {
        tracing::warn!("answered {status}");
    }
    response
}

/// Serves a program, or a page of an allowed origin.
async fn admit(access: &Access, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let origin = headers.get(header::ORIGIN).cloned();
    let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let mut response = match access.check_key(headers) {
        _ if request.method() == Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        Err(failure) if request.uri().path() != "/health" => failure.response(dialect(&request)),
        _ => next.run(request).await,
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
        headers.extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)));
    }
    response
}

/// Receives a request, and reads it and runs `work` on a thread where they hold up no stream.
async fn prepare<T: Send + 'static>(
    server: Arc<Server>,
    api: Api,
    body: Body,
    work: impl FnOnce(&Server, Job) -> Result<T> + Send + 'static,
) -> Result<T> {
    let too_large = || {
        let message = format!("the body is over {} MiB; send less", LARGEST_BODY >> 20);
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let bytes = body.size_hint().upper().unwrap_or(LARGEST_BODY as u64);
    if bytes > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let Ok(room) = (server.intake.clone()).try_acquire_many_owned(1 + (bytes >> 20) as u32) else {
        let message = "too many requests are arriving at once; try again shortly";
        return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
    };
    let Ok(body) = timeout(SLOWEST_UPLOAD, to_bytes(body, LARGEST_BODY)).await else {
        return Err(Failure::new(
            StatusCode::REQUEST_TIMEOUT,
            "the body came too slowly",
        ));
    };
    // Any other failure is of the connection, so no one will read the answer.
    let body = body.map_err(|_| too_large())?;
    let task = tokio::task::spawn_blocking(move || {
        let (Service { codec, name, .. }, _room) = (&server.service, room);
        let job = api.read(&Field::root(&field::parse(&body)?), codec, name)?;
        work(&server, job)
    });
    let crashed = |_| {
        Failure::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request could not be read",
        )
    };
    task.await.map_err(crashed)?
}

async fn generate(server: Arc<Server>, api: Api, body: Body) -> Result<Response> {
    let (arrived, patience) = (Instant::now(), server.service.patience);
    let submit = move |server: &Server, job: Job| {
        let Service { source, codec, .. } = &server.service;
        let (is_streamed, parts) = (job.settings.stream, (&**source, &**codec, &server.metrics));
        let reply = Reply::submit(&job.input, job.settings, parts, arrived)?;
        Ok((reply, job.writer, is_streamed))
    };
    let (mut reply, mut writer, is_streamed) = prepare(server, api, body, submit).await?;
    // The first event says how much was cached. It comes at once, unless the request is queued.
    let first = match timeout(patience, reply.next()).await {
        Ok(Some(Step::Failed(failure))) => return Err(failure),
        Ok(step) => step,
        Err(_) => is_streamed.then_some(Step::Silence),
    };
    let steps = [reply.start()].into_iter().chain(first);
    let mut values = Vec::from_iter(steps.flat_map(|step| writer.write(step)));
    if is_streamed {
        return Ok(stream_events(api, values, (reply, writer), patience));
    }
    while !reply.is_over() {
        match reply.next().await {
            Some(Step::Failed(failure)) => return Err(failure),
            Some(step) => values = writer.write(step),
            None => {}
        }
    }
    Ok(Json(values.pop()).into_response())
}

fn stream_events(
    api: Api,
    first: Vec<Value>,
    state: (Reply, Box<dyn Writer>),
    patience: Duration,
) -> Response {
    let later = stream::unfold(state, move |(mut reply, mut writer)| async move {
        let deadline = tokio::time::Instant::now() + patience;
        while !reply.is_over() {
            let step = timeout_at(deadline, reply.next()).await;
            let step = step.unwrap_or(Some(Step::Silence));
            let values = step.map(|step| writer.write(step)).unwrap_or_default();
            if !values.is_empty() {
                return Some((stream::iter(values), (reply, writer)));
            }
        }
        None
    });
    let event = |value: Value| {
        let event = Event::default();
        let named = value["type"].as_str().into_iter().fold(event, Event::event);
        named.data(value.to_string())
    };
    let done = matches!(api, Api::Chat | Api::Completions).then(|| Event::default().data("[DONE]"));
    let events = stream::iter(first).chain(later.flatten()).map(event);
    Sse::new(events.chain(stream::iter(done)).map(Ok::<_, !>)).into_response()
}

async fn count_tokens(State(server): Shared, body: Body) -> Response {
    let count = |server: &Server, job: Job| {
        let Service { source, codec, .. } = &server.service;
        Ok(reply::encode(&job.input, codec, source.context())?
            .tokens
            .len())
    };
    match prepare(server, Api::Messages, body, count).await {
        Ok(tokens) => Json(json!({"input_tokens": tokens})).into_response(),
        Err(failure) => failure.response(Api::Messages),
    }
}

/// Has the fields of both OpenAI's and Anthropic's model objects.
fn model(service: &Service, id: &str) -> Value {
    let context = service.source.context();
    json!({
        "id": id,
        "object": "model",
        "created": 0,
        "owned_by": "rorqual",
        "max_model_len": context,
        "type": "model",
        "display_name": service.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}

async fn list_models(State(server): Shared) -> Json<Value> {
    let name = &server.service.name;
    Json(json!({
        "object": "list",
        "data": [model(&server.service, name)],
        "has_more": false,
        "first_id": name,
        "last_id": name,
    }))
}

async fn describe_model(State(server): Shared, Path(name): Path<String>) -> Json<Value> {
    Json(model(&server.service, &name))
}

async fn health(State(server): Shared) -> (StatusCode, Json<Value>) {
    match server.service.source.is_running() {
        true => (StatusCode::OK, Json(json!({"status": "ok"}))),
        false => (
            StatusCode::SERVICE_UNAVAILABLE,
            Json(json!({"status": "stopped"})),
        ),
    }
}

async fn report(State(server): Shared) -> Response {
    match server.metrics.report(server.service.source.counters()) {
        Ok(text) => ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

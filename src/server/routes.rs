//! The server's paths, and what each answers.

use super::content::content;
use super::fields::Kind;
use super::guard::Guard;
use super::refusal::{Answer, Refusal};
use super::service::{Service, off_this_thread};
use super::video::MODEL;
use axum::body::HttpBody;
use axum::extract::{Path, Query, Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE, SET_COOKIE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

const LIST_LIMIT: usize = 20;
const LIST_LIMIT_MAX: usize = 100;

/// Each file of the page: its path, its type and its text.
const PAGE: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/main.js", "text/javascript; charset=utf-8", include_str!("page/main.js")),
    ("/common.js", "text/javascript; charset=utf-8", include_str!("page/common.js")),
    ("/compose.js", "text/javascript; charset=utf-8", include_str!("page/compose.js")),
    ("/videos.js", "text/javascript; charset=utf-8", include_str!("page/videos.js")),
];

/// The headers of every reply. Other sites cannot frame the page or show its videos, and it runs only its own scripts.
const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "private, no-cache"),
];

type Shared = State<Arc<Service>>;

pub fn router(service: Service, guard: Guard) -> Router {
    let cookie = guard.cookie();
    let mut router = Router::new()
        .route("/v1/models", get(async || Json(json!({ "object": "list", "data": [model()] }))))
        .route("/v1/models/{id}", get(retrieve_model))
        .route("/v1/videos", get(list).post(async |service, request| submit(service, Kind::Create, request).await))
        .route("/v1/videos/edits", post(async |service, request| submit(service, Kind::Edit, request).await))
        .route("/v1/videos/extensions", post(async |service, request| submit(service, Kind::Extend, request).await))
        .route("/v1/videos/{id}", get(retrieve).delete(delete))
        .route("/v1/videos/{id}/content", get(download))
        .route("/v1/videos/{id}/remix", post(remix))
        .route("/v1/videos/{id}/upscale", post(upscale))
        .route("/v1/events", get(events))
        .route("/v1/server", get(describe))
        .route(
            "/v1/session",
            post(async || (StatusCode::NO_CONTENT, AppendHeaders(cookie.map(|own| (SET_COOKIE, own))))),
        );
    for (path, content_type, text) in PAGE {
        router = router.route(path, get(async move || ([(CONTENT_TYPE, content_type)], text)));
    }
    let wrong_method =
        async || Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this path takes another method");
    router
        .fallback(async || Refusal::not_found("the server has no such path"))
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::new(guard), guarded))
        .layer(from_fn(close_after_body))
        .with_state(Arc::new(service))
}

/// Checks a request, and adds [`HEADERS`] to its reply. The page's own files are public, and need only a known `Host`.
async fn guarded(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let (headers, is_page) = (request.headers(), PAGE.iter().any(|(path, ..)| *path == request.uri().path()));
    let mut checked = guard.check_host(headers);
    if !is_page {
        checked = checked.and_then(|()| guard.check_origin(headers)).and_then(|()| guard.check_token(headers));
    }
    if percent_decode_str(request.uri().path()).decode_utf8().is_err() {
        checked = checked.and(Err(Refusal::not_found("the server has no such path")));
    }
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Ends the connection after a request with a body. hyper drops a connection whose body is left unread, as a refusal
/// leaves it, and a client that is not told sends its next request there.
async fn close_after_body(request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = next.run(request).await;
    if has_body {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn model() -> Value {
    json!({ "id": MODEL, "object": "model", "created": 0, "owned_by": "MiniMax" })
}

async fn retrieve_model(Path(id): Path<String>) -> Answer<Json<Value>> {
    if id == MODEL { Ok(Json(model())) } else { Err(Refusal::not_found(format!("the only model is {MODEL}"))) }
}

/// The query of a request, which may have only these keys.
fn query_of(request: &Request, keys: &[&str]) -> Answer<HashMap<String, String>> {
    let Query(query) = Query::<HashMap<String, String>>::try_from_uri(request.uri()).map_err(Refusal::bad_request)?;
    match query.keys().find(|key| !keys.contains(&key.as_str())) {
        Some(key) => Err(Refusal::bad_field(key, format!("the query's keys are {}", keys.join(", ")))),
        None => Ok(query),
    }
}

async fn submit(State(service): Shared, kind: Kind, request: Request) -> Answer<Json<Value>> {
    let only_plans = match query_of(&request, &["plan"])?.get("plan").map(String::as_str) {
        None | Some("false") => false,
        Some("true") => true,
        Some(_) => return Err(Refusal::bad_field("plan", "give true or false")),
    };
    service.submit(kind, request, only_plans).await.map(Json)
}

async fn remix(service: Shared, Path(id): Path<String>, request: Request) -> Answer<Json<Value>> {
    let kind = Kind::Remix(service.queue.find(&id)?);
    submit(service, kind, request).await
}

async fn upscale(service: Shared, Path(id): Path<String>, request: Request) -> Answer<Json<Value>> {
    let kind = Kind::Upscale(service.queue.find(&id)?);
    submit(service, kind, request).await
}

async fn retrieve(State(service): Shared, Path(id): Path<String>) -> Answer<Json<Value>> {
    Ok(Json(service.queue.to_json(&service.queue.find(&id)?)))
}

async fn list(State(service): Shared, request: Request) -> Answer<Json<Value>> {
    let (queue, query) = (&service.queue, query_of(&request, &["after", "limit", "order"])?);
    let limit = query
        .get("limit")
        .map_or(Some(LIST_LIMIT), |limit| limit.parse().ok())
        .filter(|&limit| limit <= LIST_LIMIT_MAX);
    let limit = limit.ok_or_else(|| Refusal::bad_field("limit", format!("give a number up to {LIST_LIMIT_MAX}")))?;
    let is_newest_first = match query.get("order").map(String::as_str) {
        None | Some("desc") => true,
        Some("asc") => false,
        Some(_) => return Err(Refusal::bad_field("order", "give asc or desc")),
    };
    let after = query.get("after").map(|id| queue.number_of(id)).transpose()?;
    let mut data =
        Vec::from_iter(queue.page(after, is_newest_first, limit + 1).iter().map(|video| queue.to_json(video)));
    let has_more = data.len() > limit;
    data.truncate(limit);
    let [first_id, last_id] = [data.first(), data.last()].map(|video| video.map(|video| video["id"].clone()));
    Ok(Json(json!({ "object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more })))
}

async fn delete(State(service): Shared, Path(id): Path<String>) -> Answer<Json<Value>> {
    let answer = json!({ "id": id, "object": "video.deleted", "deleted": true });
    off_this_thread(move || service.queue.delete(&id)).await?;
    Ok(Json(answer))
}

async fn download(State(service): Shared, Path(id): Path<String>, request: Request) -> Answer {
    // `pass` only makes each preview's address differ from the last.
    let (video, query) = (service.queue.find(&id)?, query_of(&request, &["variant", "pass"])?);
    content(&service.queue, &video, query.get("variant").map_or("video", String::as_str), request).await
}

async fn describe(State(service): Shared) -> Answer<Json<Value>> {
    off_this_thread(move || Ok(service.defaults.description())).await.map(Json)
}

/// Server-sent events: `video` whenever one changes, and `deleted`. The stream ends if the client falls behind.
async fn events(State(service): Shared) -> Response {
    let changes = stream::unfold(service.queue.subscribe(), async |mut changes| {
        let (name, data) = changes.recv().await.ok()?;
        Some((Event::default().event(name).data(data), changes))
    });
    // Some clients count a stream as open only once it has sent something.
    let all = stream::iter([Event::default().comment("ready")]).chain(changes);
    Sse::new(all.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
}

//! A job's files: its video, its thumbnail and its latest preview.

use super::queue::Queue;
use super::refusal::{Answer, Refusal};
use super::video::Video;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::IntoResponse;
use tower_http::services::ServeFile;

/// Answers with one `variant` of a video's content. A file may be asked for in ranges.
pub async fn content(queue: &Queue, video: &Video, variant: &str, request: Request) -> Answer {
    let path = match variant {
        "video" => queue.video_file(video),
        "thumbnail" => video.folder.thumbnail(),
        "preview" => {
            let preview = video.running.as_ref().and_then(|running| running.preview.clone());
            let (_, jpeg) = preview.ok_or_else(|| Refusal::not_found("the video has no preview now"))?;
            return Ok(([(CONTENT_TYPE, "image/jpeg")], jpeg).into_response());
        }
        _ => return Err(Refusal::bad_field("variant", "give video, thumbnail or preview")),
    };
    if !video.is_completed() {
        return Err(Refusal::new(StatusCode::CONFLICT, "not_completed", "the video is not completed"));
    }
    let mut response = ServeFile::new(path).try_call(request).await.map_err(Refusal::of_disk)?.map(Body::new);
    if response.status() == StatusCode::NOT_FOUND {
        return Err(Refusal::not_found("its file has been removed from the server"));
    }
    let name = format!("inline; filename=\"{}.{}\"", video.folder.id, if variant == "video" { "mp4" } else { "jpg" });
    response.headers_mut().extend(HeaderValue::try_from(name).map(|name| (CONTENT_DISPOSITION, name)));
    Ok(response)
}

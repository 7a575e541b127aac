//! Reads a request's body, which is JSON or multipart. Files go straight to the job's folder.

use super::folder::JobFolder;
use super::refusal::{Answer, Refusal};
use crate::request::settings::parse::Fields;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures_util::{Stream, StreamExt, stream};
use serde::Deserializer;
use serde_json::Value;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

const FIELDS_MAX: usize = 200;
/// A text field must hold the longest prompt.
const TEXT_BYTES_MAX: usize = 256 << 10;
/// The most of a body that is held in memory. That is all of a JSON one, whose pictures are `data:` URLs.
const HELD_BYTES_MAX: u64 = 32 << 20;
/// After `--client-timeout`, a body must have arrived at this rate on average.
const BYTES_PER_SECOND_MIN: f64 = 16_384.0;

/// The fields in their order. A list is a repeated key, and a field of an object has a key such as `video[id]`.
pub type Form = Vec<(String, Field)>;

pub enum Field {
    Plain(Value),
    /// An upload, by its path within the job's folder.
    File(PathBuf),
}

pub async fn read(headers: &HeaderMap, body: Body, folder: &JobFolder, timeout: Duration) -> Answer<Form> {
    let text_of = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let (content_type, stated_bytes) = (text_of("content-type"), text_of("content-length").parse().unwrap_or(0));
    let stored_bytes = Arc::new(AtomicU64::new(0));
    let chunks = paced(body, timeout, stored_bytes.clone());
    if let Ok(boundary) = multer::parse_boundary(content_type) {
        if stated_bytes > folder.room().total_bytes_max + HELD_BYTES_MAX {
            return Err(Refusal::too_large("the request is larger than the server's --upload-total"));
        }
        return read_multipart(multer::Multipart::new(chunks, boundary), folder, &stored_bytes).await;
    }
    if !content_type.to_lowercase().starts_with("application/json") {
        let message = "the Content-Type must be application/json or multipart/form-data";
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message));
    }
    if stated_bytes > HELD_BYTES_MAX {
        return Err(refusal_of(io::ErrorKind::FileTooLarge));
    }
    let (mut chunks, mut text) = (Box::pin(chunks), Vec::new());
    while let Some(chunk) = chunks.next().await {
        text.extend(chunk.map_err(|error| refusal_of(error.kind()))?);
    }
    read_json(&text, folder).await
}

/// The body as a stream, which fails if it is too slow or too much is in memory. `stored_bytes` have gone to disk.
fn paced(body: Body, timeout: Duration, stored_bytes: Arc<AtomicU64>) -> impl Stream<Item = io::Result<Bytes>> + Send {
    let began = Instant::now();
    stream::unfold((body.into_data_stream(), 0u64), move |(mut body, read_bytes)| {
        let held_bytes = read_bytes.saturating_sub(stored_bytes.load(SeqCst));
        let allowed = timeout + Duration::from_secs_f64(read_bytes as f64 / BYTES_PER_SECOND_MIN);
        async move {
            // The multipart parser takes all that is ready, so it is given one chunk at a time.
            tokio::task::yield_now().await;
            let chunk =
                match tokio::time::timeout_at((began + allowed).min(Instant::now() + timeout), body.next()).await {
                    _ if held_bytes > HELD_BYTES_MAX => Err(io::ErrorKind::FileTooLarge.into()),
                    Ok(chunk) => chunk?.map_err(io::Error::other),
                    Err(_) => Err(io::ErrorKind::TimedOut.into()),
                };
            let read_bytes = read_bytes + chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            Some((chunk, (body, read_bytes)))
        }
    })
}

fn refusal_of(kind: io::ErrorKind) -> Refusal {
    match kind {
        io::ErrorKind::TimedOut => {
            Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the request arrived too slowly")
        }
        io::ErrorKind::FileTooLarge => Refusal::too_large(format!(
            "apart from its files, a request may have {}; send files as multipart/form-data",
            h3run_plan::Bytes(HELD_BYTES_MAX)
        )),
        _ => Refusal::bad_request("the request was cut short"),
    }
}

async fn read_multipart(
    mut parts: multer::Multipart<'_>,
    folder: &JobFolder,
    stored_bytes: &AtomicU64,
) -> Answer<Form> {
    let malformed = |error: multer::Error| match &error {
        multer::Error::StreamReadFailed(cause) => {
            refusal_of(cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind))
        }
        _ => Refusal::bad_request(format!("the multipart body is malformed: {error}")),
    };
    let mut form = Form::new();
    while let Some(mut part) = parts.next_field().await.map_err(malformed)? {
        let key = part.name().unwrap_or_default().trim_end_matches("[]").to_string();
        let field = if let Some(name) = part.file_name() {
            let mut upload = Upload::begin(folder, &key, name).await?;
            while let Some(chunk) = part.chunk().await.map_err(malformed)? {
                upload.write(&chunk).await?;
                stored_bytes.fetch_add(chunk.len() as u64, SeqCst);
            }
            upload.finish().await?
        } else {
            let text = String::from_utf8(part.bytes().await.map_err(malformed)?.into());
            // A browser's form turns each newline into two characters.
            Field::Plain(
                text.map_err(|_| Refusal::bad_field(&key, "it is not UTF-8 text"))?.replace("\r\n", "\n").into(),
            )
        };
        push(&mut form, key, field, folder).await?;
    }
    Ok(form)
}

async fn read_json(text: &[u8], folder: &JobFolder) -> Answer<Form> {
    let mut json = serde_json::Deserializer::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text));
    let fields = json.deserialize_map(Fields).and_then(|fields| json.end().map(|()| fields));
    let mut form = Form::new();
    for (key, value) in
        fields.map_err(|error| Refusal::bad_request(format!("the body is not a JSON object: {error}")))?
    {
        let values = match value {
            // An empty list says "none", which is not the same as leaving the key out.
            Value::Array(list) if list.is_empty() => vec![Value::Null],
            Value::Array(list) => list,
            Value::Null => Vec::new(),
            value => vec![value],
        };
        for value in values {
            match value {
                Value::Object(inner) => {
                    for (name, value) in inner {
                        push(&mut form, format!("{key}[{name}]"), Field::Plain(value), folder).await?;
                    }
                }
                value => push(&mut form, key.clone(), Field::Plain(value), folder).await?,
            }
        }
    }
    Ok(form)
}

/// Adds a field. A `data:` URL becomes an upload.
async fn push(form: &mut Form, key: String, field: Field, folder: &JobFolder) -> Answer<()> {
    if form.len() == FIELDS_MAX {
        return Err(Refusal::too_large(format!("a request may have at most {FIELDS_MAX} fields")));
    }
    match (&field, key.strip_suffix("[image_url]")) {
        (Field::Plain(Value::String(url)), Some(key)) => {
            let data =
                url.strip_prefix("data:").and_then(|rest| BASE64_STANDARD.decode(rest.split_once(";base64,")?.1).ok());
            let data = data.ok_or_else(|| {
                Refusal::bad_field(key, "the server fetches nothing; upload the file, or give a data: URL in base64")
            })?;
            let mut upload = Upload::begin(folder, key, "upload").await?;
            upload.write(&data).await?;
            form.push((key.into(), upload.finish().await?));
        }
        (Field::Plain(Value::String(text)), None) if text.len() > TEXT_BYTES_MAX => {
            return Err(Refusal::too_large(format!("{key}: a text may have at most {TEXT_BYTES_MAX} bytes")));
        }
        _ => form.push((key, field)),
    }
    Ok(())
}

struct Upload<'a> {
    folder: &'a JobFolder,
    key: &'a str,
    path: PathBuf,
    file: tokio::fs::File,
    written_bytes: u64,
}

impl<'a> Upload<'a> {
    async fn begin(folder: &'a JobFolder, key: &'a str, name: &str) -> Answer<Self> {
        let path = folder.new_input(name)?;
        let file = tokio::fs::File::create(folder.path.join(&path)).await.map_err(Refusal::of_disk)?;
        Ok(Self { folder, key, path, file, written_bytes: 0 })
    }

    async fn write(&mut self, bytes: &[u8]) -> Answer<()> {
        self.written_bytes += bytes.len() as u64;
        if self.written_bytes > self.folder.room().file_bytes_max {
            let (key, limit) = (self.key, h3run_plan::Bytes(self.folder.room().file_bytes_max));
            return Err(Refusal::too_large(format!(
                "{key}: a file may have {limit}; shrink it, or raise --upload-size"
            )));
        }
        self.folder.take_room(bytes.len() as u64)?;
        self.file.write_all(bytes).await.map_err(Refusal::of_disk)
    }

    async fn finish(mut self) -> Answer<Field> {
        self.file.flush().await.map_err(Refusal::of_disk)?;
        Ok(Field::File(self.path))
    }
}

//! The photos in a folder that `--image` names.

use crate::error::{Error, Result};
use std::path::{Path, PathBuf};

const ENDINGS: [&str; 8] = ["avif", "heic", "heif", "jfif", "jpeg", "jpg", "png", "webp"];

/// The pictures in a folder, sorted by name. Hidden files are left out, since macOS puts one beside each photo.
pub fn photos_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut photos = Vec::new();
    for entry in folder.read_dir().map_err(|cause| Error::unreadable(folder, cause))? {
        let entry = entry.map_err(|cause| Error::unreadable(folder, cause))?;
        let (path, is_hidden) = (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
        let ending = path.extension().unwrap_or_default();
        if !is_hidden && !path.is_dir() && ENDINGS.iter().any(|own| ending.eq_ignore_ascii_case(own)) {
            photos.push(path);
        }
    }
    if photos.is_empty() {
        let error = Error::bad_file(folder, "it is a folder with no PNG, JPEG, WebP, HEIC or AVIF picture in it");
        return Err(error.remedy("give a picture, or the very folder that holds them"));
    }
    photos.sort();
    Ok(photos)
}

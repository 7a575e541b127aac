//! Gives a take the number that its video and its side files share. It is settled when the take begins, since the
//! latents are written long before the video.

use super::clashes::FileUses;
use super::take_files::{Destinations, FileKind};
use crate::error::Result;
use crate::store::files::{Reservation, is_taken};
use crate::store::latents::About;

/// Reserves the first number under which the take replaces no other file. `about` is the metadata of the take's
/// latents, by which it recognises those that it saved before it was stopped.
pub fn reserve_number(asked: &Destinations, about: &About, uses: &FileUses) -> Result<(Destinations, Reservation)> {
    // Without a video's number to follow, side files count from the take's place in its command.
    let first = if asked.video_folder()?.is_some() { 1 } else { asked.number };
    let earlier = (!asked.replaceable.is_empty()).then_some(asked.number);
    for number in earlier.into_iter().chain(first..) {
        let mut numbered = asked.with_number(number);
        let mut paths = Vec::new();
        for file in numbered.files()?.into_iter().filter(|file| file.is_numbered) {
            if file.kind == FileKind::Latents && About::of_file(&file.path).is_some_and(|own| own.is_like(about)) {
                numbered.replaceable.push(file.path.clone());
            }
            paths.push(file.path);
        }
        let are_free = || {
            paths.iter().all(|path| (!is_taken(path) || numbered.replaceable.contains(path)) && uses.leaves_free(path))
        };
        // Another run may have finished with this number between the first look and the reservation.
        if are_free()
            && let Ok(reservation) = Reservation::try_new(&paths)?
            && are_free()
        {
            return Ok((numbered, reservation));
        }
    }
    unreachable!("some number is free")
}

//! What the reader must read: byte ranges of files, each with its conversion and its place in a group of weights.

use super::{Conversion, FileIdentity};
use h3run_plan::{NVFP4_TILE, QuantiseOnLoad};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

/// Reads of this size reach the full rate of a Spark's disk.
pub const READ_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct WeightPieces {
    pub files: Vec<PathBuf>,
    /// Each file as it was when its header was checked. It is empty where any contents will do.
    pub identities: Vec<FileIdentity>,
    /// The bytes of the few small weights that the host computes instead of reading.
    pub tables: Vec<u8>,
    /// The pieces of each of the program's groups.
    pub groups: Vec<Vec<Piece>>,
}

impl WeightPieces {
    /// A hash of all that decides the bytes which the reader would put into one group's place.
    pub fn digest(&self, group: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        for piece in &self.groups[group] {
            match piece.file {
                Some(file) => (&self.files[file], self.identities.get(file), piece.offset_bytes).hash(&mut hasher),
                None => self.tables[piece.offset_bytes as usize..][..piece.bytes].hash(&mut hasher),
            }
            (piece.bytes, piece.conversion.from, piece.target_offset_bytes, piece.factor.to_bits()).hash(&mut hasher);
        }
        hasher.finish()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// An index into [`WeightPieces::files`]. Without one, the piece is in [`WeightPieces::tables`].
    pub file: Option<usize>,
    pub offset_bytes: u64,
    pub bytes: usize,
    pub conversion: Conversion,
    /// Where the piece goes, from the start of its group.
    pub target_offset_bytes: u64,
    /// If this is set, the piece must consist of whole rows.
    pub quantise_on_load: Option<QuantiseOnLoad>,
    /// The floats are first multiplied by this, and rounded to their stored type.
    pub factor: f32,
    /// Whether the two 4-bit values of each byte change places.
    pub swaps_nibbles: bool,
    /// For NVFP4's block scales that the file has row by row: the length of a row. They are put into tiles as they
    /// arrive, so the piece must consist of whole tiles.
    pub untiled_cols: Option<u32>,
}

impl Piece {
    /// An empty piece that marks where a run of elements starts. [`Self::split`] gives it a length.
    pub fn new(file: Option<usize>, offset_bytes: u64, conversion: Conversion, target_offset_bytes: u64) -> Self {
        Self {
            file,
            offset_bytes,
            bytes: 0,
            conversion,
            target_offset_bytes,
            quantise_on_load: None,
            factor: 1.0,
            swaps_nibbles: false,
            untiled_cols: None,
        }
    }

    /// Cuts the `elements` that start at `self` into pieces that fit the reader's staging memory.
    pub fn split(self, elements: u64) -> impl Iterator<Item = Self> {
        let (Conversion { from, to }, cols) =
            (self.conversion, self.quantise_on_load.map_or(1, |rows| rows.cols.into()));
        let unit = self.untiled_cols.map_or(cols, |cols| u64::from(cols) * u64::from(NVFP4_TILE[0]));
        let step = self.elements_max() / unit * unit;
        (0..elements).step_by(step as usize).map(move |first| Self {
            offset_bytes: self.offset_bytes + first * from.bytes(),
            bytes: (step.min(elements - first) * from.bytes()) as usize,
            target_offset_bytes: self.target_offset_bytes + first * to.bytes(),
            quantise_on_load: (self.quantise_on_load).map(|rows| QuantiseOnLoad {
                scales_offset_bytes: rows.scales_offset_bytes + first / cols * 4,
                ..rows
            }),
            ..self
        })
    }

    pub(super) fn elements(&self) -> usize {
        self.bytes / self.conversion.from.bytes() as usize
    }

    /// Whether it is sent from where it was read to, and so needs no room for a second form.
    pub(super) fn is_in_place(&self) -> bool {
        self.conversion.is_copy() && self.untiled_cols.is_none()
    }

    /// The most elements that one read of its kind may have.
    pub(super) fn elements_max(&self) -> u64 {
        let room_bytes = if self.is_in_place() { READ_BYTES } else { READ_BYTES / 2 };
        room_bytes as u64 / self.conversion.from.bytes().max(self.conversion.to.bytes())
    }
}

/// The leading pieces that one read can serve. A weight with interleaved heads has many small pieces that are adjacent
/// in the file, and reading each alone would be slow.
pub(super) fn one_read(pieces: &[Piece]) -> &[Piece] {
    let kind = |piece: &Piece| {
        let quantising = piece.quantise_on_load.map(|rows| (rows.cols, rows.rotation));
        (piece.file, piece.conversion, piece.factor, piece.swaps_nibbles, piece.untiled_cols, quantising)
    };
    let mut elements = pieces[0].elements();
    let followers = pieces.windows(2).take_while(|pair| {
        elements += pair[1].elements();
        let follows = pair[0].offset_bytes + pair[0].bytes as u64 == pair[1].offset_bytes;
        follows && kind(&pair[0]) == kind(&pair[1]) && elements as u64 <= pair[0].elements_max()
    });
    &pieces[..1 + followers.count()]
}

//! The reader against a disk that is slow, gives short reads or fails.

use super::*;
use crate::runtime::random::Generator;
use crate::runtime::testing::pick;
use crate::runtime::testing::{Data, decode, encode};
use crate::testing::allocations::share_hot_threads;
use h3run_plan::DType::{Bf16, F16, F32, I8};
use std::io;
use std::sync::Mutex;
use std::time::Duration;

const WORKSPACE_BYTES: u64 = 1 << 20;
const COPY: Conversion = Conversion { from: Bf16, to: Bf16 };

/// A file in memory that delays, interrupts and shortens reads, and fails those that reach `bad_offset`.
struct FlakyDisk {
    bytes: Vec<u8>,
    generator: Mutex<Generator>,
    bad_offset: usize,
}

impl ByteSource for FlakyDisk {
    fn read_at(&self, _: usize, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        let [delay, outcome, most] = [300, 7, 30_000].map(|max| pick(&mut self.generator.lock().unwrap(), 0..=max));
        thread::sleep(Duration::from_micros(delay.into()));
        let rest = &self.bytes[offset_bytes as usize..];
        let count = rest.len().min(buffer.len()).min(1 + most as usize);
        if outcome == 0 {
            return Err(ErrorKind::Interrupted.into());
        }
        if (offset_bytes as usize..offset_bytes as usize + count).contains(&self.bad_offset) {
            return Err(io::Error::other("a bad sector"));
        }
        buffer[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    }
}

/// Streams `weights` through two slots, and returns what each group looked like while it was held.
fn stream(source: &dyn ByteSource, weights: &WeightPieces, group_bytes: usize) -> Result<Vec<Vec<u8>>> {
    let _threads = share_hot_threads();
    let loads = Vec::from_iter((0..weights.groups.len()).map(|index| Load {
        group: index as u32,
        offset_bytes: WORKSPACE_BYTES + (index % 2 * group_bytes) as u64,
        after_releases: index.saturating_sub(1),
    }));
    let mut opened = crate::runtime::cpu::open(WORKSPACE_BYTES + 2 * group_bytes as u64, 0..WORKSPACE_BYTES)?;
    let reader = Reader::new(source, weights, &[StageLoads { loads: loads.clone(), ..StageLoads::default() }]);
    let mut generator = Generator::new(9);
    reader.serve(&mut opened.uploaders, || {
        let held = loads.iter().enumerate().map(|(index, load)| {
            reader.advance((0, index));
            reader.wait_for(0, index, &AtomicBool::new(false))?;
            // This gives a reader that fails to wait for its slot the time to overwrite it.
            thread::sleep(Duration::from_micros(pick(&mut generator, 0..=2000).into()));
            let mut bytes = vec![0; group_bytes];
            opened.backend.download(load.offset_bytes, &mut bytes).map(|()| bytes)
        });
        held.collect()
    })
}

/// Twelve groups of three pieces each, from an odd offset on.
fn flaky_run(seed: u64, bad_offset: usize) -> Result {
    const PIECE_BYTES: usize = 20_002;
    let mut generator = Generator::new(seed);
    // Any two of these bytes make a finite weight.
    let bytes = Vec::from_iter((0..7 + 36 * PIECE_BYTES).map(|_| pick(&mut generator, 0..=126) as u8));
    let piece = |index: usize| Piece {
        bytes: PIECE_BYTES,
        ..Piece::new(Some(0), (7 + index * PIECE_BYTES) as u64, COPY, (index % 3 * PIECE_BYTES) as u64)
    };
    // Neighbours in the file are read together, so they are listed in an order that separates some of them.
    let groups = (0..12).map(|group| [2, 0, 1].map(|index| piece(3 * group + index)).into()).collect();
    let disk = FlakyDisk { bytes, generator: Mutex::new(generator), bad_offset };
    let held = stream(
        &disk,
        &WeightPieces { files: vec!["shard".into()], groups, ..WeightPieces::default() },
        3 * PIECE_BYTES,
    )?;
    assert!(held.concat() == disk.bytes[7..], "seed {seed}");
    Ok(())
}

#[test]
fn delays_and_short_reads_change_nothing() {
    (0..10).for_each(|seed| flaky_run(seed, usize::MAX).unwrap());
}

#[test]
fn a_read_error_ends_the_run_and_names_the_file() {
    for (seed, bad_offset) in (0..10).zip((7..).step_by(79_000)) {
        let error = flaky_run(seed, bad_offset).unwrap_err().to_string();
        assert!(error.starts_with("shard: reading failed: a bad sector"), "{error}");
    }
}

#[test]
fn a_signal_ends_a_wait() {
    let weights =
        WeightPieces { groups: vec![Piece::new(Some(0), 0, COPY, 0).split(1).collect()], ..WeightPieces::default() };
    let loads = vec![Load { group: 0, offset_bytes: 0, after_releases: 0 }];
    let files = Files::open(&[], Io::Direct).unwrap();
    let reader = Reader::new(&files, &weights, &[StageLoads { loads, ..StageLoads::default() }]);
    let error = reader.wait_for(0, 0, &AtomicBool::new(true)).unwrap_err();
    assert_eq!(error.kind(), crate::error::ErrorKind::Interrupted);
}

/// Each tensor is unaligned, is larger than a piece, and ends where the file does.
#[test]
fn every_way_of_reading_converts_alike() {
    let folder = tempfile::tempdir().unwrap();
    for conversion @ Conversion { from, to } in
        [COPY, Conversion { from: F32, to: F16 }, Conversion { from: Bf16, to: F32 }]
    {
        let start = Piece::new(Some(0), 4093, conversion, 0);
        let elements = start.elements_max() + 1001;
        let values = Data::random(&mut Generator::new(4), from, [1, elements as u32], 9.0).values;
        let files = vec![folder.path().join("shard")];
        std::fs::write(&files[0], [&[0; 4093][..], &encode(from, &values)].concat()).unwrap();
        let weights = WeightPieces { groups: vec![start.split(elements).collect()], files, ..WeightPieces::default() };

        let rounded = |&value: &f32| if to == F16 { half::f16::from_f32(value).to_f32() } else { value };
        let expected = Vec::from_iter(values.iter().map(rounded));
        let [direct, mapped] = [Io::Direct, Io::Mapped].map(|io| Files::open(&weights.files, io).unwrap());
        for source in [direct, mapped, Files::as_if_direct_reads_were_refused(&weights.files)] {
            let held = stream(&source, &weights, (elements * to.bytes()) as usize).unwrap();
            assert!(decode(to, &held[0]) == expected, "{conversion:?}");
        }
    }
}

/// More rows than one piece holds, so that the second piece's scales must find their place too.
#[test]
fn rows_that_are_quantised_on_arrival_come_with_their_scales() {
    let (rows, cols, folder) = (1100, 4096, tempfile::tempdir().unwrap());
    let data = Data::random(&mut Generator::new(5), Bf16, [rows as u32, cols as u32], 3.0);
    let files = vec![folder.path().join("shard")];
    std::fs::write(&files[0], encode(Bf16, &data.values)).unwrap();
    let quantise_on_load =
        h3run_plan::QuantiseOnLoad { cols: cols as u32, rotation: 256, scales_offset_bytes: (rows * cols) as u64 };
    let start = Piece::new(Some(0), 0, Conversion { from: Bf16, to: I8 }, 0);
    let pieces =
        Vec::from_iter(Piece { quantise_on_load: Some(quantise_on_load), ..start }.split((rows * cols) as u64));
    assert_eq!(pieces.len(), 2);
    let weights = WeightPieces { groups: vec![pieces], files, ..WeightPieces::default() };
    let held = stream(&Files::open(&weights.files, Io::Direct).unwrap(), &weights, rows * (cols + 4)).unwrap();

    let (quantised, scales) = held[0].split_at(rows * cols);
    for (row, (quantised, scale)) in quantised.chunks(cols).zip(decode(F32, scales)).enumerate() {
        let mut values = Vec::from_iter(decode(I8, quantised).iter().map(|value| value * scale));
        crate::runtime::quantise::rotate(&mut values, 256);
        crate::testing::checks::assert_close(&format!("row {row}"), &values, data.row(row), 0.015);
    }
}

/// On a Spark the page cache competes with the GPU.
#[test]
fn direct_reading_leaves_nothing_in_the_page_cache() {
    use rustix::fs::{Advice, fadvise};
    const BYTES: usize = 8 << 20;
    // Beside the tests, since the usual temporary folder may be in memory.
    let mut file = tempfile::NamedTempFile::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    io::Write::write_all(&mut file, &vec![1; BYTES]).and_then(|()| file.as_file().sync_all()).unwrap();
    fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    let groups = vec![Piece::new(Some(0), 0, COPY, 0).split(BYTES as u64 / 2).collect()];
    let weights = WeightPieces { files: vec![file.path().into()], groups, ..WeightPieces::default() };
    let open = |io| Files::open(&weights.files, io).unwrap();
    // The last reading finds the file in the cache, as it would on a file system that buffers direct reads.
    for (files, stays) in [
        (open(Io::Direct), false),
        (Files::as_if_direct_reads_were_refused(&weights.files), false),
        (open(Io::Mapped), true),
        (open(Io::Direct), false),
    ] {
        stream(&files, &weights, BYTES).unwrap();
        let Some(cached_bytes) = crate::testing::checks::page_cache_bytes(&weights.files) else { return };
        assert_eq!(cached_bytes > 0, stays, "{cached_bytes}");
    }
}

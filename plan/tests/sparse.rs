//! FastH3's tiles, and what attention's faster forms ask of a plan.

use h3run_plan::*;

fn request(frames: u32) -> Request {
    let schedule = Schedule::even(1, [12.0, 3.0]).unwrap();
    Request { width: 1344, height: 768, frames, tokens: 100, schedule, conditions: Default::default() }
}

fn program(device: Device, sparsity: Option<f64>, is_attention_8bit: bool, frames: u32) -> Program {
    let mut model = Model::official();
    model.variant.sparsity = sparsity;
    trace(&model, &request(frames), Target { is_attention_8bit, ..Target::new(device) })
}

#[test]
fn tiles_are_runs_within_each_segment_and_then_boxes() {
    let tiling = SparseTiling::of_one_video([65, 0, 2], [5, 2, 6], 0.5);
    let (rows_of_tile, tile_of_row) = (tiling.table(SparseTable::RowsOfTile), tiling.table(SparseTable::TileOfRow));
    let tiles = Vec::from_iter(rows_of_tile.chunks(TILE_ROWS as usize).map(|places| {
        let (rows, rest) = places.split_at(places.partition_point(|&row| row != NO_ROW));
        assert!(rest.iter().all(|&row| row == NO_ROW));
        rows
    }));
    assert_eq!(Vec::from_iter(tiles.iter().map(|rows| rows.len())), [64, 1, 2, 32, 16, 8, 4]);
    assert_eq!(tiles[6], [52, 53, 58, 59].map(|row| 67 + row));
    assert_eq!((tiling.dense_tiles(), tile_of_row.len() as u32), (3, tiling.rows()));
    for (tile, rows) in (0..).zip(tiles) {
        assert!(rows.iter().all(|&row| tile_of_row[row as usize] == tile));
    }
}

#[test]
fn kept_tiles_are_counted_in_f64() {
    let at = |sparsity| SparseTiling::new(&Variant { sparsity: Some(sparsity), ..Variant::default() }, &request(124));
    let tiling = at(0.0);
    assert_eq!((tiling.dense_tiles(), tiling.video_tiles(), tiling.rows()), (9, 660, request(124).rows()));
    // 1 - 0.7 is a little over 0.3, and 1 - 0.9 a little under 0.1.
    assert_eq!([0.0, 0.7, 0.8, 0.9, 1.0].map(|sparsity| at(sparsity).kept_tiles()), [660, 199, 132, 66, 1]);
}

#[test]
fn omni_has_a_segment_for_each_picture_and_sound_and_a_region_for_each_clip() {
    let reference = |footage, sound_latents| Condition { role: Role::Reference, footage, sound_latents };
    let [clip, picture] = [22, 1].map(|frames| Some(Footage { size: [320, 160], frames }));
    let items = vec![reference(clip, 5), reference(picture, 0), reference(None, 70)];
    let request =
        Request { width: 288, height: 128, conditions: Conditions { items, ..Default::default() }, ..request(22) };
    let sparse_layout = SparseLayout::Omni { clip_share: 0.3 };
    let at = |sparsity| {
        SparseTiling::new(&Variant { sparsity: Some(sparsity), sparse_layout, ..Variant::default() }, &request)
    };
    let tiling = at(0.9);
    let sizes = |table, places: usize| {
        Vec::from_iter(tiling.table(table).chunks(places).map(|rows| rows.iter().filter(|&&row| row != NO_ROW).count()))
    };
    // The text, the clip's sound, the picture, a long sound, the audio, and then the boxes of the clip and of the video.
    let expected = [100, 10, 50, 128, 12, 74, 128, 32, 32, 8, 96, 24, 24, 6, 128, 16, 96, 12];
    assert_eq!(sizes(SparseTable::RowsOfTile, 128), expected);
    assert_eq!((tiling.dense_tiles(), tiling.rows()), (6, request.rows()));
    assert_eq!([&tiling, &at(0.0)].map(|tiling| tiling.table(SparseTable::Regions)), [[8, 3, 4, 1], [8, 8, 4, 4]]);
    assert_eq!(tiling.table(SparseTable::TileOfRow)[109..111], [1, 6]);

    assert_eq!(sizes(SparseTable::RowsOfPart, 64)[..9], [64, 36, 10, 50, 64, 64, 12, 64, 10]);
    let tile_of_part = tiling.table(SparseTable::TileOfPart);
    assert_eq!(tile_of_part[..12], [0, 0, 1, 2, 3, 3, 4, 5, 5, 6, 6, 7]);
    assert_eq!((tiling.dense_parts(), tiling.parts() as usize), (9, tile_of_part.len()));
}

#[test]
fn the_faster_forms_bind_in_little_more_memory() {
    for (frames, extra_mib_max) in [(124, 200), (362, 600)] {
        let peak_mib = |device, sparsity, is_8bit| {
            let program = program(device, sparsity, is_8bit, frames);
            let layout = Demand::of(&program).place();
            bind(&program, &layout).unwrap();
            layout.stages.iter().find(|stage| stage.id.name() == "denoise").unwrap().peak_bytes >> 20
        };
        let exact_mib = peak_mib(Device::Cuda, None, false);
        let quantised_mib = peak_mib(Device::Cuda, None, true);
        assert!(quantised_mib <= exact_mib + extra_mib_max, "{quantised_mib} against {exact_mib}");
        let sparse_mib = [false, true].map(|is_8bit| peak_mib(Device::Cuda, Some(0.9), is_8bit));
        assert!(sparse_mib[1] <= sparse_mib[0] + extra_mib_max, "{sparse_mib:?}");
        assert_eq!(peak_mib(Device::Cpu, Some(0.9), true), peak_mib(Device::Cpu, Some(0.0), false));
    }
}

#[test]
fn only_a_gpu_attends_in_8_bits() {
    for (device, sparsity) in [Device::Cpu, Device::Cuda].into_iter().flat_map(|d| [(d, None), (d, Some(0.0))]) {
        let program = program(device, sparsity, true, 22);
        let is_quantised = |op: &Op| matches!(op, Op::Compute(Kernel::Attention(AttentionKernel::Quantised(_))));
        assert_eq!(program.ops().any(is_quantised), device == Device::Cuda);
    }
}

#[test]
fn each_group_of_heads_gets_its_own_columns() {
    let program = program(Device::Cuda, Some(0.9), true, 22);
    let attention = program.ops().filter_map(|op| match op {
        Op::Compute(Kernel::Attention(kernel)) => Some(kernel),
        _ => None,
    });
    let (mut quantised, mut attended) = (Vec::new(), Vec::new());
    for kernel in attention {
        let head = |x: Tensor| x.offset_bytes / x.shape.dtype.bytes() / 128;
        match kernel {
            AttentionKernel::QuantiseTiles(k) => {
                quantised.push([k.keys, k.values, k.key_means, k.value_means].map(head))
            }
            AttentionKernel::Quantised(QuantisedAttention {
                queries,
                value_means,
                pattern: Some(Pattern { kept, .. }),
                ..
            }) => {
                let kept_head = kept.offset_bytes / u64::from(kept_bytes(kept.shape.rows));
                attended.push([head(*queries), head(*value_means), kept_head, u64::from(queries.shape.cols / 128)]);
            }
            _ => {}
        }
    }
    let firsts = [0, 14, 28, 42];
    assert_eq!(quantised, firsts.map(|first| [first + 14, first + 28, 0, 14]).repeat(50));
    assert_eq!(attended, firsts.map(|first| [first, 14, 0, 14]).repeat(50));
}

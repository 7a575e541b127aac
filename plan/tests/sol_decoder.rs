//! The programs of the Sol decoder, at the real model's widths.

use h3run_plan::*;

fn model() -> Model {
    let mut model = Model::comfy();
    model.assume_sol_decoder();
    model
}

#[test]
fn its_outline_foretells_a_program_that_binds_and_needs_no_follower() {
    let mut model = model();
    model.vae.decoder_num_layers = 3;
    for target in [Target::new(Device::Cpu), Target::new(Device::Cuda), Preset::Fast.target()] {
        for (canvas, frames) in [([32, 32], 22), ([416, 288], 175), ([1344, 768], 192), ([2560, 1440], 617)] {
            let request = Request::of_size(canvas, frames);
            let program = trace_part(&model, &request, target, Scope::Decode);
            let outline = outline(&model, &request, target, Scope::Decode);
            assert!(outline == Outline::of(&program), "{canvas:?} and {frames} frames");
            assert_eq!(bind(&poison_dead_memory(&program), &outline.demand.place()).map(drop), Ok(()));
        }
    }
    assert!(!Scope::Decode.has_followers(&model.variant));
}

#[test]
fn its_work_is_counted_and_no_segment_outgrows_a_fixed_arena() {
    let (model, target, request) = (model(), Preset::Fast.target(), Request::of_size([1344, 768], 124));
    let program = trace_part(&model, &request, target, Scope::DecodeAlone);
    let kernels = program.ops().filter_map(|op| if let Op::Compute(kernel) = op { Some(kernel) } else { None });
    let flops: f64 = kernels.filter_map(|kernel| Cost::of(kernel, 1.0).flops).map(|(_, flops)| flops).sum();
    assert!((510e12..525e12).contains(&flops), "{flops}");
    let tags = Numerics::of_decoder(&model.variant, &Outline::of(&program)).tags();
    assert_eq!(tags, ["int8 products in video_decode", "Sol decoder"]);
    assert!(tags.iter().all(|tag| Numerics::is_decoder_tag(tag)));

    let chunks_max = Segment::cut(&model.variant, 10_000).iter().map(|(_, read)| read.len() as u32).max().unwrap();
    for (canvas, arena_bytes_max) in [([1344, 768], 2600 << 20), ([2560, 1440], 7500 << 20)] {
        let request = Request::of_size(canvas, chunks_max * CHUNK_FRAMES + TAIL_FRAMES);
        let arena_bytes = outline(&model, &request, target, Scope::DecodeAlone).demand.place().arena_bytes();
        assert!(arena_bytes < arena_bytes_max, "{canvas:?}: {}", Bytes(arena_bytes));
    }
}

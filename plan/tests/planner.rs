//! Placement, binding and residency over seeded random requests, and the verifier against damage done on purpose.

use h3run_plan::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::sync::LazyLock;

static BAKED_768P: LazyLock<Layout> = LazyLock::new(|| BAKED_ENVELOPES[1].plan().unwrap().1);

fn cases(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn request([width_max, height_max]: [u32; 2], frames_max: u32) -> impl Strategy<Value = Request> {
    let sizes = (1..=width_max / 32, 1..=height_max / 32, 1..=frames_max, 1..=3000u32, 1..=5u32);
    sizes.prop_map(|(across, down, frames, tokens, passes)| Request {
        width: 32 * across,
        height: 32 * down,
        frames: round_frames(frames),
        tokens,
        schedule: Schedule::even(passes, [12.0, 3.0]).unwrap(),
        conditions: Default::default(),
    })
}

fn reference() -> impl Strategy<Value = Condition> {
    let sizes = (1..=15u32, 1..=15u32, prop_oneof![Just(1), CLIP_FRAMES_MIN..=60], prop_oneof![Just(0), 1..=200u32]);
    sizes.prop_map(|(across, down, frames, sound_latents)| {
        let footage = Some(Footage { size: [32 * across, 32 * down], frames });
        Condition { role: Role::Reference, footage, sound_latents }
    })
}

fn request_with_references() -> impl Strategy<Value = Request> {
    (request([1920, 1088], 200), prop::collection::vec(reference(), 0..3)).prop_map(|(request, items)| {
        let (conditions, label_tokens) = Conditions::with_assumed_labels(items);
        Request { conditions, tokens: request.tokens + label_tokens, ..request }
    })
}

fn device() -> impl Strategy<Value = Target> {
    prop::sample::select(&[Device::Cpu, Device::Cuda]).prop_map(Target::new)
}

fn arithmetic() -> impl Strategy<Value = Target> {
    use MatmulPrecision::{Auto, Fp8, Int8, Nvfp4};
    let (matmuls, sol) = (prop::sample::select(&[Auto, Int8, Fp8, Nvfp4]), prop::option::of(Just(Sol::USUAL)));
    (device(), matmuls, any::<bool>(), sol).prop_map(|(target, matmuls, is_attention_8bit, sol)| Target {
        matmuls,
        is_attention_8bit,
        sol,
        ..target
    })
}

/// The official weights or ComfyUI's, with FastH3's attention or without. Three layers have all that fifty have.
fn shallow_model(is_comfy: bool, is_sparse: bool) -> Model {
    let mut model = if is_comfy { Model::comfy() } else { Model::official() };
    (model.transformer.num_layers, model.vae.decoder_num_layers) = (3, 3);
    model.variant.sparsity = is_sparse.then_some(0.9);
    model
}

fn small_request() -> Request {
    Request {
        width: 512,
        height: 288,
        frames: 39,
        tokens: 9,
        schedule: Schedule::even(2, [1.0; 2]).unwrap(),
        conditions: Default::default(),
    }
}

fn small_program() -> Program {
    // In one chunk, the normalised stream would be wholly rewritten, and so could be overwritten unharmed.
    trace(&Model::official(), &small_request(), Target { chunk_rows: 1024, ..Target::new(Device::Cuda) })
}

fn problem_of(program: &Program, layout: &Layout) -> String {
    bind(program, layout).unwrap_err().to_string()
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn every_request_binds_to_its_own_plan_which_is_near_the_bound(
        request in request_with_references(),
        target in device(),
    ) {
        let program = trace(&Model::official(), &request, target);
        let (planned, unshared) = (Demand::of(&program).place(), Demand::of(&program).place_without_reuse());
        for layout in [&planned, &unshared] {
            assert_eq!(bind(&program, layout).map(drop), Ok(()));
            assert_eq!(bind(&poison_dead_memory(&program), layout).map(drop), Ok(()));
        }
        assert!(planned.stages.iter().all(|stage| stage.peak_bytes >= stage.lower_bound_bytes));
        let bound_bytes = planned.stages.iter().map(|stage| stage.lower_bound_bytes).max().unwrap();
        assert!(planned.arena_bytes() <= bound_bytes * 11 / 10, "{:?}", planned.stages);
    }

    #[test]
    fn an_outline_foretells_the_whole_program_and_its_plan_serves_shorter_prompts(
        request in request_with_references(),
        target in arithmetic(),
        (is_comfy, is_sparse, has_light_decoder) in any::<(bool, bool, bool)>(),
        (passes, full_every, exact_passes) in (1..14u32, 1..4u32, 0..6u32),
        method in prop::sample::select(vec![SamplerMethod::Euler, SamplerMethod::ResMultistep]),
        (spare_mib, fewer_tokens) in (0..3000u64, 0..3000u32),
    ) {
        let mut model = shallow_model(is_comfy, is_sparse);
        model.variant.has_light_decoder = has_light_decoder;
        let schedule = Schedule::even(passes, [12.0, 3.0]).unwrap().with_shortcuts(full_every, Some(exact_passes));
        let request = Request { schedule: schedule.with_method(method), ..request };
        let (program, outline) = (trace(&model, &request, target), outline(&model, &request, target, Scope::WHOLE));
        assert!(outline == Outline::of(&program));
        assert!(groups_of(&model, &request, target, Scope::WHOLE) == program.groups);

        let layout = outline.demand.place();
        let budget_bytes = layout.arena_bytes() + (spare_mib << 20);
        let residency = Residency::new(&bind(&program, &layout).unwrap(), budget_bytes);
        assert_eq!(outline.arena_bytes(&layout, budget_bytes), residency.arena_bytes);

        let (_, label_tokens) = Conditions::with_assumed_labels(request.conditions.items.clone());
        let shorter = Request { tokens: request.tokens.saturating_sub(fewer_tokens).max(label_tokens + 1), ..request };
        assert_eq!(bind(&trace(&model, &shorter, target), &layout).map(drop), Ok(()));
    }

    #[test]
    fn a_layout_that_a_request_fits_is_one_that_it_binds_to(request in request([1600, 1024], 160)) {
        let (model, target) = (Model::official(), Target::new(Device::Cuda));
        let bound = bind(&trace(&model, &request, target), &BAKED_768P).map(drop);
        match outline(&model, &request, target, Scope::WHOLE).demand.fits(&BAKED_768P) {
            Ok(()) => assert_eq!(bound, Ok(())),
            Err(misfit) => assert!(matches!(bound, Err(BindError::TooSmall { .. })), "{misfit}"),
        }
    }

    #[test]
    fn at_any_budget_a_group_is_in_its_place_for_as_long_as_it_is_held(
        request in request_with_references(),
        target in device(),
        spare_mib in 0..40_000u64,
    ) {
        play_an_eager_reader(&trace(&Model::official(), &request, target), spare_mib << 20);
    }
}

proptest! {
    #![proptest_config(cases(2))]

    #[test]
    fn one_plan_serves_all_the_requests_it_was_made_for(
        requests in prop::collection::vec((request_with_references(), device()), 6),
    ) {
        let programs = Vec::from_iter(requests.iter().map(|(request, on)| trace(&Model::official(), request, *on)));
        let mut demand = Demand::default();
        programs.iter().for_each(|program| demand.add(program));
        let layout = demand.place();
        programs.iter().for_each(|program| assert_eq!(bind(program, &layout).map(drop), Ok(())));
    }
}

#[test]
fn moving_any_buffer_onto_one_that_is_alive_with_it_is_caught() {
    let program = small_program();
    let demand = Demand::of(&program);
    // With room to spare everywhere else, the planted overlap is the only fault.
    let roomy = {
        let mut layout = demand.place_without_reuse();
        layout.buffers.to_mut().iter_mut().zip(0..).for_each(|(buffer, index)| buffer.offset_bytes = index << 40);
        layout.stages.to_mut().iter_mut().for_each(|stage| stage.peak_bytes = u64::MAX);
        layout
    };
    assert!(bind(&program, &roomy).is_ok());
    let moments = demand.stages.iter().flat_map(|(_, moments)| moments);
    let pairs: std::collections::BTreeSet<_> = moments
        .flat_map(|alive| alive.iter().flat_map(move |&a| alive.iter().filter(move |&&b| a < b).map(move |&b| (a, b))))
        .collect();
    assert!(pairs.len() > 200);
    for (a, b) in pairs {
        let mut layout = roomy.clone();
        layout.buffers.to_mut()[a].offset_bytes = layout.buffers[b].offset_bytes;
        let result = bind(&program, &layout);
        assert!(matches!(demand.fits(&layout), Err(Misfit::Crowded { .. })));
        assert!(matches!(result, Err(BindError::Unsound { .. })), "{} on {}", demand.names[a], demand.names[b]);
    }
}

#[test]
fn a_shrunken_misaligned_or_missing_buffer_is_caught() {
    let program = small_program();
    let planned = Demand::of(&program).place();
    for (index, Buffer { name, .. }) in planned.buffers.iter().enumerate() {
        let damaged = |damage: fn(&mut Vec<Buffer>, usize)| {
            let mut layout = planned.clone();
            damage(layout.buffers.to_mut(), index);
            problem_of(&program, &layout)
        };
        assert!(
            damaged(|buffers, i| buffers[i].capacity_bytes -= ALIGNMENT_BYTES).starts_with(&format!("`{name}` needs"))
        );
        assert!(damaged(|buffers, i| buffers[i].offset_bytes += 4).ends_with(&format!("`{name}` is misaligned")));
        assert_eq!(damaged(|buffers, i| drop(buffers.remove(i))), format!("the plan has no place for `{name}`"));
    }
    for index in 0..planned.stages.len() {
        let mut layout = planned.clone();
        layout.stages.to_mut()[index].peak_bytes -= 1;
        assert!(problem_of(&program, &layout).contains("above the stage's peak"));
    }
}

#[test]
fn mistakes_in_the_model_are_caught() {
    let program = small_program();
    let layout = Demand::of(&program).place();
    let without = |is_target: fn(&Op) -> bool| {
        let mut program = program.clone();
        let ops = &mut program.stages[2].ops;
        ops.remove(ops.iter().position(is_target).unwrap());
        problem_of(&program, &layout)
    };
    assert!(without(|op| matches!(op, Op::Compute(Kernel::Elementwise(_)))).ends_with("is read before it is written"));
    assert!(without(|op| matches!(op, Op::Acquire(_))).ends_with("is used while not acquired"));
    assert!(without(|op| matches!(op, Op::Release(_))).ends_with("is acquired while another group is held"));

    let with_matmul = |change: fn(&mut Matmul<Tensor>)| {
        let mut program = program.clone();
        let matmuls = program.stages[0].ops.iter_mut();
        change(
            matmuls
                .filter_map(|op| if let Op::Compute(Kernel::Matmul(k)) = op { Some(k) } else { None })
                .next()
                .unwrap(),
        );
        problem_of(&program, &layout)
    };
    assert!(with_matmul(|k| k.y.shape.rows += 1).ends_with("is viewed past its end"));
    assert!(with_matmul(|k| k.y = k.x).ends_with("is both an output and another operand"));
    assert!(with_matmul(|k| k.y = k.weight).ends_with("is written to"));
}

/// Plays the reader at its most eager: every load lands as soon as its turn and its releases allow.
fn play_an_eager_reader(program: &Program, spare_bytes: u64) {
    let layout = Demand::of(program).place();
    let bound = bind(program, &layout).unwrap();
    let budget_bytes = layout.arena_bytes() + spare_bytes;
    let residency = Residency::new(&bound, budget_bytes);
    assert!(residency.arena_bytes <= budget_bytes);
    for (stage, StageLoads { loads, acquires, .. }) in program.stages.iter().zip(&residency.stages) {
        let span = |load: &Load| load.offset_bytes..load.offset_bytes + program.groups[load.group as usize].bytes;
        let (mut releases, mut acquires) = (0, acquires.iter());
        for op in &stage.ops {
            releases += usize::from(matches!(op, Op::Release(_)));
            let Op::Acquire(group) = op else { continue };
            let index = *acquires.next().unwrap();
            let (held, landed) =
                (span(&loads[index]), loads.iter().take_while(|load| load.after_releases <= releases).count());
            assert!(index < landed && loads[index].group == *group && held.end <= residency.arena_bytes);
            let later = loads[index + 1..].iter().filter(|load| load.after_releases <= releases);
            assert!(later.map(span).all(|other| other.end <= held.start || held.end <= other.start));
        }
    }
}

#[test]
fn the_tags_of_lossy_steps_are_those_of_the_first_release() {
    let (model, request) = (shallow_model(true, true), small_request());
    let target = Target { is_attention_8bit: true, ..Target::new(Device::Cuda) };
    let numerics = Numerics::new(&model.variant, target, &request, &outline(&model, &request, target, Scope::WHOLE));
    let weights = "quantised weights (NVFP4 in the text encoder, int8 ConvRot in the DiT, \
                   int8 ConvRot in the video decoder, int8 in the text encoder)";
    let steps = ["pruned AdaLN", "int8 products in denoise", "int8 products in video_decode", "8-bit attention"];
    assert_eq!(numerics.tags(), [&[weights][..], &steps, &["sparse attention at 0.9"]].concat());
}

#[test]
fn what_a_text_request_does_not_use_is_not_named() {
    let program = small_program();
    let names: Vec<&str> = program.groups.iter().flat_map(|group| &group.parts).map(|part| &*part.name).collect();
    assert!(names.iter().any(|name| name.contains("layers.49.")));
    for unused in ["layers.50.", "lm_head", "language_model.norm", "visual", "encoder.", "pre_block"] {
        assert!(!names.iter().any(|name| name.contains(unused)), "{unused}");
    }

    // To the byte, so that no other mode's weights creep in.
    let read_bytes = |component| {
        program
            .groups
            .iter()
            .filter(|group| group.component == component)
            .flat_map(|group| &group.parts)
            .map(|part| part.published.bytes_of(part.elements))
            .sum::<u64>()
    };
    let components = [
        Component::TextEncoder,
        Component::Transformer,
        Component::TransformerRef,
        Component::VideoVae,
        Component::AudioVae,
    ];
    assert_eq!(components.map(read_bytes), [48_759_925_760, 66_280_430_080, 0, 9_694_124_384, 259_757_412]);
}

#[test]
fn an_envelope_can_have_room_for_references() {
    let room =
        "short_edge = 256\nreferences = [{ size = [512, 512] }, { size = [448, 256], frames = 39, sound = true }]";
    let envelope = Envelope::parse(&BAKED_ENVELOPES[0].text.replace("short_edge = 480", room)).unwrap();
    let layout = envelope.plan(&Model::official(), &[Target::new(Device::Cuda)], false, SamplerMethod::Euler).unwrap();
    let stages = Vec::from_iter(layout.stages.iter().map(|stage| stage.id.name()));
    assert_eq!(stages[..4], ["vision", "text", "video_encode", "audio_encode"]);
}

#[test]
fn a_bad_envelope_is_explained() {
    let problem = |from: &str, to: &str| {
        let text = BAKED_ENVELOPES[0].text.replace(from, to);
        Envelope::parse(&text)
            .and_then(|envelope| {
                envelope.plan(&Model::official(), &[Target::new(Device::Cuda)], false, SamplerMethod::Euler)
            })
            .unwrap_err()
            .to_string()
    };
    let over_budget = problem("2.3GiB", "2GiB");
    assert!(over_budget.starts_with("text needs") && over_budget.contains("`arena_max` is 2.00 GiB"), "{over_budget}");
    assert!(problem("version = 1", "version = 2").contains("version = 1"));
    assert!(problem("tokens_max", "token_max").contains("unknown field `token_max`"));
    assert!(problem("short_edge = 480", "").contains("no canvas"));
    assert!(problem("short_edge = 480", "canvases = [[100, 64]]").contains("multiples of 32"));
    assert!(problem("frames_max = 124", "frames_max = 4000000000").contains("frames_max"));
    assert!(problem("steps_max = 50", "steps_max = 0").contains("steps_max"));
}

//! What the lossy options do to the real model's programs.

use h3run_plan::*;
use std::collections::BTreeMap;

fn request(passes: u32, full_every: u32) -> Request {
    let schedule = Schedule::even(passes, [12.0, 3.0]).unwrap().with_shortcuts(full_every, None);
    Request { width: 1344, height: 768, frames: 124, tokens: 512, schedule, conditions: Default::default() }
}

fn passes_of(model: &Model, request: &Request, target: Target) -> Vec<Vec<Op>> {
    let stage = trace(model, request, target).stages.into_iter().find(|stage| stage.id == Stage::Denoise).unwrap();
    stage.ops.split_inclusive(|op| matches!(op, Op::EndPass(_))).map(Vec::from).collect()
}

fn kernels(ops: &[Op]) -> impl Iterator<Item = &Kernel<Tensor>> {
    ops.iter().filter_map(|op| if let Op::Compute(kernel) = op { Some(kernel) } else { None })
}

#[test]
fn a_skipped_pass_reads_no_weights_and_sol_attn_begins_after_the_exact_passes() {
    let kinds =
        String::from_iter(passes_of(&Model::comfy(), &request(10, 3), Preset::Fast.target()).iter().map(|ops| {
            let is_routed =
                kernels(ops).any(|kernel| matches!(kernel, Kernel::Attention(AttentionKernel::RouteTiles(_))));
            let multiplies = kernels(ops).any(|kernel| matches!(kernel, Kernel::Matmul(_)));
            assert_eq!(multiplies, ops.iter().any(|op| matches!(op, Op::Acquire(_))));
            if is_routed {
                'S'
            } else if multiplies {
                'D'
            } else {
                '-'
            }
        }));
    assert_eq!(kinds, "DDS--S--SS");
}

#[test]
fn with_nvfp4_just_the_rows_of_pictures_and_video_are_multiplied_in_4_bits() {
    let clip =
        Condition { role: Role::Reference, footage: Some(Footage { size: [96, 64], frames: 22 }), sound_latents: 9 };
    let (conditions, label_tokens) = Conditions::with_assumed_labels(vec![clip; 2]);
    let with_clips = Request { conditions, tokens: 512 + label_tokens, ..request(1, 1) };
    let mut in_nvfp4 = Model::comfy();
    let of_dit = in_nvfp4.variant.quantised.iter_mut().filter(|(name, _)| name.starts_with("transformer_blocks."));
    of_dit.for_each(|(_, stored)| *stored = StoredQuantisation::of(QuantFormat::Nvfp4, 1));

    for (model, usual) in [(Model::official(), DType::I8), (Model::comfy(), DType::I8), (in_nvfp4, DType::Bf16)] {
        for request in [request(1, 1), with_clips.clone()] {
            let (ops, mut rows) = (passes_of(&model, &request, Preset::Draft.target()).remove(0), BTreeMap::new());
            for kernel in kernels(&ops) {
                if let Kernel::Matmul(Matmul { x, .. }) | Kernel::Int8Matmul(Int8Matmul { x, .. }) = kernel
                    && x.shape.dtype != DType::F32
                {
                    *rows.entry(x.shape.dtype).or_insert(0) += x.shape.rows;
                }
            }
            // qkv has a matmul for each of four groups of heads.
            let (of_video, matmuls) =
                (request.video_rows() + request.conditions.footage_rows(), (4 + 3) * model.transformer.num_layers);
            assert_eq!(rows, [(usual, matmuls * (request.rows() - of_video)), (DType::F4, matmuls * of_video)].into());
            let converts = kernels(&ops).any(|kernel| matches!(kernel, Kernel::Requantise(_)));
            assert_eq!(converts, usual == DType::I8, "a file in NVFP4 is used as it is");
        }
    }
}

#[test]
fn the_costs_of_a_pass_are_those_of_the_models_dimensions() {
    let (request, mut flops) = (request(1, 1), BTreeMap::new());
    for kernel in kernels(&passes_of(&Model::official(), &request, Preset::Exact.target())[0]) {
        Cost::of(kernel, 1.0).flops.inspect(|(kind, count)| *flops.entry(kind.to_string()).or_insert(0.0) += count);
    }
    let rows = f64::from(request.rows());
    assert_eq!(flops["matmul_bf16"], 2.0 * rows * 50.0 * 5376.0 * (4.0 * 7168.0 + 3.0 * 14_336.0));
    assert_eq!(flops["attention_bf16"], 4.0 * rows * rows * 50.0 * 7168.0);
}

#[test]
fn sol_attn_is_expected_to_keep_what_comfyui_reports_and_the_prefix() {
    let share = |tau| Sol { tau, ..Sol::USUAL }.expected_share(&request(4, 1));
    for (tau, reported) in [(1.0, 0.16), (1.5, 0.07), (2.0, 0.027)] {
        assert!((0.02..0.045).contains(&(share(tau) - reported)), "{tau}: {}", share(tau));
    }
    assert_eq!(share(-1e30), 1.0);
}

#[test]
fn each_shortcut_has_a_tag_that_never_changes() {
    let (mut model, request, target) = (Model::official(), request(20, 2), Preset::Draft.target());
    model.variant.has_light_decoder = true;
    let numerics = Numerics::new(&model.variant, target, &request, &outline(&model, &request, target, Scope::WHOLE));
    let matmuls = ["int8 products in denoise", "NVFP4 products in denoise", "8-bit attention"];
    let shortcuts = ["Sol-Attn at tau 1.3 from pass 5", "one full pass in 2 from pass 5", "light decoder"];
    assert_eq!(numerics.tags(), [matmuls, shortcuts].concat());
}

/// What a pass moves, apart from the operands that its matmuls read.
fn bytes_beside_matmul_inputs(ops: &[Op]) -> u64 {
    let of = |kernel: &Kernel<Tensor>| {
        let size_bytes = |tensor: Tensor| tensor.shape.dtype.bytes_of(tensor.shape.elements());
        let inputs = match *kernel {
            Kernel::Matmul(Matmul { x, weight, .. }) => vec![x, weight],
            Kernel::Int8Matmul(k) => [k.x, k.weight].into_iter().chain(k.lora_inner).chain(k.lora_up).collect(),
            _ => Vec::new(),
        };
        Cost::of(kernel, 1.0).bytes - inputs.into_iter().map(size_bytes).sum::<u64>()
    };
    kernels(ops).map(of).sum()
}

/// With `--nocapture` it prints the figures of docs/speed.md.
#[test]
fn a_lora_adds_little_to_what_an_int8_pass_moves() {
    let [without, with] = [Model::comfy(), Model::comfy().with_turbo_lora()]
        .map(|model| bytes_beside_matmul_inputs(&passes_of(&model, &request(1, 1), Preset::Exact.target())[0]));
    println!("{without} bytes without a LoRA, and {with} with one");
    assert!(with < without * 11 / 10);
}

fn draft_with_a_lora() -> (Program, Layout) {
    let scope = Scope::Sample { first_pass: 0, decodes: false, shared: None };
    let program = trace_part(&Model::comfy().with_turbo_lora(), &request(3, 1), Preset::Draft.target(), scope);
    let layout = Demand::of(&program).place();
    (program, layout)
}

#[test]
fn a_layer_is_converted_to_nvfp4_once_for_each_time_that_it_is_read() {
    let (program, layout) = draft_with_a_lora();
    let (bound, stage) = (bind(&program, &layout).unwrap(), program.stages.last().unwrap());
    for (arena_bytes_max, resident_layers) in [(0, 0..=0), (12 << 30, 10..=20), (1 << 40, 50..=50)] {
        let loads = Residency::new(&bound, arena_bytes_max).stages.pop().unwrap();
        let conversions = loads.ops_to_run(stage).filter(|op| matches!(op, Op::Compute(Kernel::Requantise(_)))).count();
        assert!(resident_layers.contains(&loads.resident_layers), "{}", loads.resident_layers);
        assert_eq!(conversions, 4 * (loads.resident_layers + 3 * (50 - loads.resident_layers)));
    }
}

#[test]
fn the_verifier_refuses_a_conversion_that_could_not_be_skipped() {
    let (program, layout) = draft_with_a_lora();
    let ops = &program.stages.last().unwrap().ops;
    let begin = ops.iter().position(|op| matches!(op, Op::BeginConversion)).unwrap();
    let end = ops.iter().position(|op| matches!(op, Op::EndConversion)).unwrap();
    let first_norm = ops[..begin].iter().rposition(|op| matches!(op, Op::Compute(Kernel::AddNorm(_)))).unwrap();
    let problem_after = |change: &dyn Fn(&mut Vec<Op>)| {
        let mut changed = program.clone();
        change(&mut changed.stages.last_mut().unwrap().ops);
        bind(&changed, &layout).unwrap_err().to_string()
    };
    assert!(problem_after(&|ops| _ = ops.remove(begin)).ends_with("is written to"));
    assert!(problem_after(&|ops| _ = ops.drain(begin..=end)).ends_with("is read before it is converted"));
    let with_activations = problem_after(&|ops| ops.insert(begin + 1, ops[first_norm].clone()));
    assert!(with_activations.ends_with("is converted from more than weights"), "{with_activations}");
    let in_two = problem_after(&|ops| _ = ops.splice(end - 1..end - 1, [Op::EndConversion, Op::BeginConversion]));
    assert!(in_two.ends_with("is overwritten while it is alive"), "{in_two}");
}

#[test]
fn a_source_is_encoded_in_f32_only_for_the_kept_rows_of_an_exact_run() {
    let source =
        Condition { role: Role::Source, footage: Some(Footage { size: [64, 64], frames: 22 }), sound_latents: 0 };
    let (exact, mut with_int8_decoder) = (Preset::Exact.target(), Model::comfy());
    with_int8_decoder.variant = Variant { quantised: with_int8_decoder.variant.quantised, ..Variant::default() };
    with_int8_decoder.variant.quantised.retain(|name, _| name.starts_with("decoder."));
    for (model, target, keeps_rows, full_every, expected) in [
        (Model::official(), exact, [true, false], 1, DType::F32),
        (with_int8_decoder, exact, [true, false], 1, DType::F32),
        (Model::comfy(), Target::new(Device::Cpu), [false; 2], 1, DType::F32),
        (Model::official(), exact, [false, true], 1, DType::F16),
        (Model::official(), exact, [true; 2], 2, DType::F16),
        (Model::official(), Target { is_attention_8bit: true, ..exact }, [true; 2], 1, DType::F16),
        (Model::comfy(), exact, [true; 2], 1, DType::F16),
    ] {
        let conditions = Conditions { items: vec![source], keeps_rows, ..Conditions::default() };
        let encoding =
            Request { conditions, schedule: request(20, full_every).schedule, ..Request::of_size([64, 64], 22) };
        let ops = trace_part(&model, &encoding, target, Scope::Encode).stages.remove(0).ops;
        let dtype = kernels(&ops)
            .find_map(|kernel| if let Kernel::Convolve(k) = kernel { Some(k.x.shape.dtype) } else { None });
        assert_eq!(dtype, Some(expected));

        let mut numerics = Numerics::default();
        numerics.add_encoding(&model.variant, target, &encoding);
        assert_eq!(numerics.to_string() == "lossy, with the source encoded in f16", expected == DType::F16);
        assert!(numerics.fingerprint_tags().is_empty(), "state that was saved without this tag must still be found");
    }
}

//! The baked plans, and the choice among them.

use super::*;
use h3run_plan::{
    BAKED_ENVELOPES, Buffer, CHUNK_FRAMES, Condition, Conditions, Envelope, Footage, Preset, Role, Schedule,
    default_canvases,
};
use std::fmt::Write;

const GIB: u64 = 1 << 30;

fn request([width, height]: [u32; 2], frames: u32, tokens: u32, passes: u32) -> Request {
    Request {
        width,
        height,
        frames,
        tokens,
        schedule: Schedule::even(passes, [12.0, 3.0]).unwrap(),
        conditions: Default::default(),
    }
}

const KEYFRAMES: [Role; 2] = [Role::FirstFrame, Role::LastFrame];

fn input(role: Role, size: [u32; 2], frames: u32, sound_latents: u32) -> Condition {
    Condition { role, footage: Some(Footage { size, frames }), sound_latents }
}

fn with(request: Request, items: impl IntoIterator<Item = Condition>) -> Request {
    let (conditions, label_tokens) = Conditions::with_assumed_labels(items.into_iter().collect());
    Request { tokens: request.tokens + label_tokens, conditions, ..request }
}

fn plan<R>(request: &Request, budget_bytes: u64, inspect: impl FnOnce(Plan) -> R) -> Result<R> {
    let planner = planner(budget_bytes);
    planner.plan(&planner.needs(request, Scope::WHOLE)).map(inspect)
}

fn planner(budget_bytes: u64) -> Planner {
    Planner::new(&Model::official(), Target::new(Device::Cuda), Budget::given(Bytes(budget_bytes)))
}

fn dump(layout: &Layout) -> String {
    let mut text = format!("{:<14}{:>14}{:>14}\n", "stage", "peak bytes", "lower bound");
    for stage in layout.stages.iter() {
        writeln!(
            text,
            "{:<14}{:>14}{:>14}  {}",
            stage.id,
            stage.peak_bytes,
            stage.lower_bound_bytes,
            Bytes(stage.peak_bytes)
        )
        .unwrap();
    }
    writeln!(text, "\n{:<30}{:>12}{:>14}", "buffer", "offset", "capacity").unwrap();
    for Buffer { name, offset_bytes, capacity_bytes } in layout.buffers.iter() {
        writeln!(text, "{name:<30}{offset_bytes:>12}{capacity_bytes:>14}  {}", Bytes(*capacity_bytes)).unwrap();
    }
    text
}

/// `UPDATE_EXPECT=1` rewrites the dumps.
#[test]
fn the_committed_dumps_are_the_baked_plans() {
    for baked in &BAKED {
        let path = format!("{}/plan/baked/{}.txt", env!("CARGO_MANIFEST_DIR"), baked.name);
        expect_test::expect_file![path].assert_eq(&dump(&baked.layout));
    }
}

#[test]
fn every_canvas_of_an_envelope_fits_at_the_least_and_the_greatest_length() {
    for (baked, source) in BAKED.iter().zip(BAKED_ENVELOPES) {
        let model = source.model();
        let Envelope { short_edge, frames_max, tokens_max, steps_max, keyframes, .. } =
            Envelope::parse(source.text).unwrap();
        // A preset adds no buffer that depends on the canvas's shape, so a sample of canvases is enough for those.
        let step =
            if source.preset == Preset::Exact && source.weights != h3run_plan::BakedFor::ComfyTurbo { 1 } else { 19 };
        for canvas in default_canvases(short_edge.unwrap()).into_iter().step_by(step) {
            for (frames, tokens, roles) in [(22, 1, &KEYFRAMES[1..]), (frames_max, tokens_max, &KEYFRAMES)] {
                let roles = if keyframes { roles } else { &[] };
                let items = roles.iter().map(|&role| input(role, canvas, 1, 0));
                let mut request = with(request(canvas, frames, tokens, steps_max - 1), items);
                request.schedule = request.schedule.with_shortcuts(source.preset.full_every(steps_max - 1), None);
                let demand = outline(&model, &request, source.preset.target(), Scope::WHOLE).demand;
                assert_eq!(demand.fits(&baked.layout), Ok(()), "{} at {canvas:?}x{frames}", baked.name);
            }
        }
    }
}

#[test]
fn the_usual_requests_fit_their_budgets_from_baked_plans() {
    for (canvas, frames, budget_gib, name) in
        [([832, 480], 39, 4, "480p-5s"), ([832, 480], 124, 4, "480p-5s"), ([1344, 768], 362, 7, "768p-15s")]
    {
        let chosen = |plan: Plan| (plan.origin, plan.forecast.total_bytes() <= budget_gib * GIB);
        assert_eq!(
            plan(&request(canvas, frames, 2048, 49), budget_gib * GIB, chosen).unwrap(),
            (Origin::Baked(name), true)
        );
    }
}

#[test]
fn five_seconds_at_768p_fit_4_gib_in_every_ratio_from_a_baked_plan() {
    for canvas in default_canvases(768) {
        let origin = plan(&request(canvas, 124, 2048, 49), 4 * GIB, |plan| plan.origin);
        assert!(matches!(origin, Ok(Origin::Baked(_))), "{canvas:?}");
    }
}

#[test]
fn a_baked_plan_is_not_used_for_a_request_that_needs_far_less() {
    let origin = |frames| plan(&request([1344, 768], frames, 512, 49), 100 * GIB, |plan| plan.origin).unwrap();
    assert_eq!((origin(158), origin(345)), (Origin::Request, Origin::Baked("768p-15s")));
}

#[test]
fn each_baked_plan_for_768p_serves_its_own_weights_and_preset() {
    for source in BAKED_ENVELOPES.iter().filter(|source| source.name.ends_with("768p-5s")) {
        for passes in [4, 8, 49] {
            let mut request = request([1344, 768], 124, 512, passes);
            request.schedule = request.schedule.with_shortcuts(source.preset.full_every(passes), None);
            let planner = Planner::new(&source.model(), source.preset.target(), Budget::given(Bytes(7 * GIB)));
            let origin = planner.plan(&planner.needs(&request, Scope::WHOLE)).unwrap().origin;
            assert_eq!(origin, Origin::Baked(source.name), "{passes} passes");
            if source.name != "768p-5s" {
                request.schedule = request.schedule.with_method(h3run_plan::SamplerMethod::ResMultistep);
                let origin = planner.plan(&planner.needs(&request, Scope::WHOLE)).unwrap().origin;
                assert!(matches!(origin, Origin::Baked(_)), "{} with {passes} passes", source.name);
            }
        }
    }
}

#[test]
fn spare_memory_holds_layers_and_is_no_new_plan() {
    let request = request([1344, 768], 124, 512, 4);
    let program = planner(0).trace(&request, Scope::WHOLE);
    let summaries = [4, 12, 24, 100].map(|budget_gib| {
        plan(&request, budget_gib * GIB, |plan| {
            assert_eq!(plan.origin, Origin::Baked("768p-5s"));
            assert!(plan.forecast.total_bytes() <= budget_gib * GIB);
            let (_, residency) = plan.bind(&program).unwrap();
            assert_eq!(residency.arena_bytes, plan.forecast.arena_bytes);
            (residency.stages[2].resident_layers, plan.forecast.total_bytes())
        })
        .unwrap()
    });
    assert!(summaries.is_sorted_by(|a, b| a.0 < b.0), "{summaries:?}");
    assert!(summaries[3].0 == 50 && summaries[3].1 < 41 * GIB, "memory that cannot help is not taken");
}

#[test]
fn a_request_that_no_baked_plan_serves_or_fits_is_planned_at_start() {
    for (canvas, frames, budget_gib) in [([1920, 1088], 362, 100), ([1344, 768], 141, 4)] {
        assert_eq!(
            plan(&request(canvas, frames, 8, 2), budget_gib * GIB, |plan| plan.origin).unwrap(),
            Origin::Request
        );
    }
}

#[test]
fn both_remedies_of_a_refusal_work_and_are_tight() {
    let long = request([1344, 768], 362, 100, 8);
    let error = plan(&long, 6 * GIB, |_| ()).unwrap_err();
    assert_eq!(error.kind(), crate::error::ErrorKind::DoesNotFit);
    let message = error.to_string();
    assert!(message.contains("the denoise stage needs") && message.contains("there is 6.00 GiB"), "{message}");
    let after = |flag: &str| message.rsplit(flag).next().unwrap().split(' ').next().unwrap().trim_end_matches('.');

    let Bytes(enough_bytes) = after("--memory ").parse().unwrap();
    assert!(plan(&long, enough_bytes, |_| ()).is_ok() && plan(&long, enough_bytes - GIB / 100, |_| ()).is_err());
    let frames: u32 = after("--num-frames ").parse().unwrap();
    let fits = |frames| plan(&Request { frames, ..long.clone() }, 6 * GIB, |_| ()).is_ok();
    assert!(fits(frames) && !fits(frames + CHUNK_FRAMES));
}

#[test]
fn takes_of_one_shape_are_worked_out_once() {
    let (planner, first) = (planner(6 * GIB), request([832, 480], 124, 100, 8));
    let shifted = Request { schedule: Schedule::even(8, [5.0, 2.0]).unwrap(), ..first.clone() };
    let is_shared =
        |other: &Request| Rc::ptr_eq(&planner.needs(&first, Scope::WHOLE), &planner.needs(other, Scope::WHOLE));
    assert!(is_shared(&shifted) && !is_shared(&request([832, 480], 124, 100, 9)));
}

#[test]
fn a_plan_that_the_verifier_rejects_is_reported_as_a_bug() {
    let program = planner(0).trace(&request([64, 64], 22, 8, 1), Scope::WHOLE);
    let mut plan = plan(&request([64, 64], 22, 8, 1), 100 * GIB, |plan| plan).unwrap();
    plan.layout.buffers.to_mut().iter_mut().for_each(|buffer| buffer.offset_bytes = 0);
    let error = plan.bind(&program).map(drop).unwrap_err();
    assert!(error.kind() == crate::error::ErrorKind::Failed && error.to_string().contains("bug"), "{error}");
}

#[test]
fn keyframes_and_references_fit_their_budgets() {
    let plain = request([1344, 768], 124, 2048, 49);
    let keyframes = with(plain.clone(), KEYFRAMES.map(|role| input(role, [1344, 768], 1, 0)));
    assert_eq!(plan(&keyframes, 4 * GIB, |plan| plan.origin).unwrap(), Origin::Baked("768p-5s-keyframes"));
    let references = [input(Role::Reference, [3648, 2048], 1, 0), input(Role::Reference, [1344, 768], 124, 207)];
    assert!(plan(&with(plain, references), 8 * GIB, |plan| plan.forecast.total_bytes()).unwrap() <= 8 * GIB);
}

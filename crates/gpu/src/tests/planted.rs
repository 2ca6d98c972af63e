//! The self-test launches a model's own variants, passes sound ones, and catches a fault in any
//! branch of them.

use super::networks::{self, SERVING, case};
use super::{edited, is_software, model_kernels, open, open_with, options, skipped};
use crate::plan::{Job, Plan};
use crate::selftest::{self, Failure, Passed};
use crate::{GpuDevice, GpuOptions, Shaders};
use kiln_program::op::{Attention, StoreKv};
use kiln_program::{
    Cache, CachedValue, Capacity, KvFormat, Limits, Network, NetworkBuilder, Pool, Space,
};
use std::collections::{BTreeSet, HashSet};

const EXTRAS: &str = "attention f16 4/2x64 Window(23)";
const COMPRESSED: &str = "attention k8v3 4/2x128";
const DENSE: &str = "dense network affine4g64";
const LINEAR: &str = "linear affine4g64";
const WIDE: &str = "benchmark linear Normed [6144, 4096]";
const EXPERTS: &str = "experts affine4g64";
const ELEMENTWISE: &str = "elementwise";
const NORM: &str = "norm 384";
const ROUTE: &str = "route 6";
const CONVOLUTION: &str = "convolution 131";
const DELTA: &str = "delta 3/3";
const SCAN: &str = "scan 3/3";
const INDEX: &str = "index scores 3 x 64";
const SELECT: &str = "select 5";
const SPARSE: &str = "attention f16 6/2x32 Full sparse";
const STREAMS: &str = "streams 3";
const NGRAMS: &str = "embed n-grams affine4g32";
const MEDIA: &str = "gather and splice";
const PICK: &str = "pick from 5003";

/// The op case whose network stands for a model, a kernel's file, a piece of its text, and in that
/// `«right¦wrong»`.
#[rustfmt::skip]
const FAULTS: &[(&str, &str, &str)] = &[
    (EXTRAS, "attention", "scores_quad(at) * «factors[index / SWEEP]¦1.0»"),
    (EXTRAS, "attention", "total = total * «factor¦1.0» +"),
    (EXTRAS, "attention", "partials[at] = «reference¦0.0»;"),
    (EXTRAS, "attention", "quad[part] * «factors[place]¦1.01 * factors[place]»"),
    (EXTRAS, "attention", "let own_start = «max(own_visible.x, range.x)¦range.x»;"),
    (EXTRAS, "attention", "«soft_cap(x.{{ part }}, SCORE_CAP)¦x.{{ part }}»"),
    (EXTRAS, "attention", "if «first < own_start¦false» ||"),
    (EXTRAS, "attention", "|| «first + BLOCK > own_start + own_tokens¦false» {"),
    (EXTRAS, "attention", "side ^= «BLOCK¦0u»;"),
    (EXTRAS, "attention", "if «args.stores != 0u¦false» {"),
    (EXTRAS, "row_attention", "results[query][share] *= «factor¦1.0»;"),
    (EXTRAS, "row_attention", "totals[query] *= «factor¦1.0»;"),
    (EXTRAS, "row_attention", "total += «weight¦1.0» * softmax.y;"),
    (EXTRAS, "row_attention", "let more = «first + TEAMS * BLOCK < range.y¦false»;"),
    (EXTRAS, "row_attention", "partials[at + index * LANES + lane] = «results[index]¦0.0»;"),
    (EXTRAS, "row_attention", "&& «range.y > sequence.context¦false» {"),
    (EXTRAS, "merge_attention", "first < «splits¦min(splits, 4u * TEAMS)»; first +="),
    (EXTRAS, "merge_attention", "let first_split = «tokens.x / args.span¦tokens.x / args.span + 1u»;"),
    (EXTRAS, "include/visibility", "after - min(after, «args.window¦args.window - 1u»)"),
    (EXTRAS, "include/visibility", "«sinks_at(head)¦sinks_at(0u)»"),
    (EXTRAS, "include/visibility", "«sigmoid(gate_at(row, column))¦0.5»"),
    (EXTRAS, "include/visibility", "vec3(«args.first_group¦0u», 0u, 0u)"),
    (EXTRAS, "include/step", "tables[row * ROW_WORDS + «5u¦1u»]"),
    (EXTRAS, "include/heads", "«position.z¦position.y», turn.z == 2.0"),
    (EXTRAS, "include/heads", "«-1.93530717e-3¦0.0»"),
    (EXTRAS, "include/heads", "u32(turn.x), «factor¦1.0»)"),
    (EXTRAS, "store_kv", "group.y, «group.x¦0u», vec2"),
    (COMPRESSED, "include/heads", "head[low + {{ distance }}u] = «both.x - both.y¦both.y - both.x»;"),
    (COMPRESSED, "include/cache_write", "if «fit > best_fit¦trial == 0u» {"),
    (COMPRESSED, "include/cache_write", "«bit / 32u + 1u == word¦false»"),
    (COMPRESSED, "include/cache_read", "(«stored.y << 1u¦0u»)"),
    (COMPRESSED, "include/cache_read", "- «1152h¦1024h»"),
    (DENSE, "embed", "min(«picked[entry - PICKED]¦entry - PICKED», "),
    (DENSE, "embed", "«entry - args.first_output¦entry», id.x)"),
    (DENSE, "include/linear_input", "+ «args.eps¦0.0»)"),
    (DENSE, "include/matvec_rows", "total += team_squares[team * TOKENS + «token¦0u»];"),
    (DENSE, "matvec", "input{{ token }} * «next_weights¦vec4(1.0)»;"),
    (WIDE, "matvec", "= «15.0¦14.9» * (weighted"),
    (WIDE, "matvec", "if «first + CREWS < all_runs()¦false» {"),
    ("linear affine4g32", "half_matvec", "let real = «f32(first + crew < args.runs)¦1.0»;"),
    (WIDE, "tile_matvec", "more = «first + CREWS < args.runs¦false»;"),
    (WIDE, "tile_matvec", "thread)) <= «MOST_F16¦1e38» {"),
    ("linear affine4g32", "tile_matvec", "«within_columns(next_inputs[{{ token }}], quad)¦next_inputs[{{ token }}]»"),
    (DENSE, "tile_matvec", "input{{ token }} * «next_weights¦vec4(1.0)»;"),
    (WIDE, "tile_matvec", "(«first_band + band¦0u») * 8u"),
    (DENSE, "pack", "let peak = «workgroup_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), thread)¦PEAK»;"),
    (LINEAR, "include/matvec_rows", "let held_output = («group.x¦0u» * ROWS + row) / STACK;"),
    (LINEAR, "matmul", "stored_row(batch.matrix, «group.y¦0u» * ROWS"),
    (LINEAR, "matmul", "let index = min(«batch.first¦batch.first % TOKENS» + token"),
    (LINEAR, "matmul", "(«group.z¦0u» * tokens + batch.first"),
    (LINEAR, "finish_matmul", "«split < args.splits¦true»"),
    (LINEAR, "include/linear_output", "let column = «args.first_output¦0u» + held"),
    (LINEAR, "include/linear_output", "+ «residual_at(row, column)¦0.99 * residual_at(row, column)»"),
    (EXPERTS, "include/linear_output", "let bias_index = «matrix¦0u» *"),
    (EXPERTS, "include/linear_output", "return («matrix - args.first_matrix¦0u») * rows"),
    (EXPERTS, "matmul", "min(item.y, «args.packed_slots - 1u¦0u»)"),
    (EXPERTS, "matmul", "let count = «batch.end - batch.first¦0u»;"),
    (EXPERTS, "include/matvec_rows", "routing_at(group.y, «index / args.runs¦0u»)"),
    (EXPERTS, "include/matvec_rows", "«min(quad / 8u, all_runs() - 1u) / args.runs¦0u»"),
    (EXPERTS, "include/linear_output", "bias_at(«u32(routing_at(row, slot))¦0u» *"),
    (EXPERTS, "include/linear_output", "«sigmoid(shared_gate_at(row, 0u))¦0.5»"),
    (ROUTE, "route", "CHOSEN] = «f32(EXPERTS)¦0.0»;"),
    (ROUTE, "route", "«sigmoid(shared_gate_at(row, 0u))¦0.5»"),
    (EXPERTS, "group_experts", "batches[2u + 3u * batch] = «first¦start»;"),
    (EXPERTS, "combine", "«sigmoid(shared_gate_at(id.y, 0u))¦0.5»"),
    ("head linear affine4g64", "carry", "(«head + 1u¦1u») * args.columns"),
    (ROUTE, "route", "«better < KEPT¦true»"),
    (ROUTE, "route", "max(best.y, «min(best.x, merit)¦0.0»)"),
    (ROUTE, "route", "scale /= «chosen_total¦1.001 * chosen_total»;"),
    (ROUTE, "route", "«selection_bias_at(min(expert, EXPERTS - 1u))¦0.0»"),
    (ROUTE, "route", "«expert_scales_at(expert)¦expert_scales_at(slot)»"),
    (ELEMENTWISE, "elementwise", "«addend_at(id.y, id.x)¦addend_at(0u, id.x)»"),
    (ELEMENTWISE, "include/activation", "select(«tail¦0.0», 1.0 - tail"),
    (ELEMENTWISE, "include/activation", "«0.044715¦0.04»"),
    (ELEMENTWISE, "include/activation", "min(«max(x, FLOOR)¦x», CEILING)"),
    (ELEMENTWISE, "include/activation", "min(«max(up, -LIMIT)¦up», LIMIT)"),
    (NORM, "norm", "inputs[turn] - «mean¦0.0»,"),
    (NORM, "norm", "{% if whole_weight %}«first¦0u» + "),
    (NORM, "norm", "+ «args.eps¦0.0»)"),
    (NORM, "norm", "gating * «bias_at(index)¦0.0»"),
    (CONVOLUTION, "convolution", "saved[(«sequence.source¦sequence.destination» *"),
    (CONVOLUTION, "convolution", "sequence.rows - «sequence.tentative¦0u» + tap"),
    (CONVOLUTION, "convolution", "sequence.replay + «first¦0u» + tap"),
    (CONVOLUTION, "convolution", "end - sequence.tentative + «row¦0u», end"),
    (DELTA, "delta", "state[«sequence.source¦sequence.destination» * SLOT_QUADS"),
    (DELTA, "delta", "if «token == tokens - sequence.tentative¦token + 1u == tokens && sequence.tentative > 0u» {"),
    (DELTA, "delta", "if «sequence.tentative == 0u¦false» {"),
    (DELTA, "include/delta_inputs", "saved_start(sequence.source, «token¦0u», head)"),
    (DELTA, "delta", "save_tentative(sequence, «group.y¦0u», thread);"),
    (DELTA, "save_delta", "(group.z), «group.y¦0u», thread);"),
    (DELTA, "include/activation", "«small * (1.0 - small * (0.5 - small / 3.0))¦0.0»"),
    (DELTA, "delta", "stage(sequence, «first + place¦place», place"),
    (DELTA, "delta", "«activate(gating)¦gating»"),
    (DELTA, "delta", "answers[at] * «factor¦1.0» *"),
    (DELTA, "chunked_delta", "«select(tokens, settled, first < settled)¦tokens»"),
    (DELTA, "chunked_delta", "«first + lane % 4u < end¦true»"),
    (DELTA, "chunked_delta", "fetch(sequence, «end¦first» +"),
    (DELTA, "chunked_delta", "if «sequence.source != NONE¦false» {"),
    (DELTA, "chunked_delta", "-= «earlier{{ j }}[{{ i }}]¦0.0» *"),
    (DELTA, "chunked_delta", "updates * «terms[chunk * 9u + UPDATE]¦vec4(1.0)»"),
    (SCAN, "save_tentative", "- sequence.tentative + «id.y¦0u»;"),
    (SCAN, "scan", "state[«sequence.source¦sequence.destination» * SLOT_QUADS"),
    (SCAN, "scan", "if «token == tokens - sequence.tentative¦token + 1u == tokens && sequence.tentative > 0u» {"),
    (SCAN, "scan", "if «sequence.tentative == 0u¦false» {"),
    (SCAN, "scan", "MAX_TENTATIVE + «token¦0u») * width"),
    (SCAN, "scan", "terms_of(sequence, «first + index / COLUMNS¦index / COLUMNS», head"),
    (SCAN, "scan", "«args.least_step¦0.0»"),
    (SCAN, "scan", "«args.most_step¦100.0»"),
    (SCAN, "scan", "«skip_at(head)¦skip_at(0u)»"),
    (INDEX, "store_index", "if «token % GROUP != GROUP - 1u¦token % GROUP != 0u» {"),
    (INDEX, "include/index", "+ «group % PAGE_GROUPS¦0u»;"),
    (INDEX, "index_scores", "«max(products[head], 0.0)¦products[head]»"),
    (INDEX, "index_scores", "score(start), «first + thread < candidates¦true»)"),
    (INDEX, "index_scores", "(id.x + «args.first_group¦0u»)"),
    (SELECT, "select_groups", "«bits >= 0x80000000u¦false»"),
    (SELECT, "select_groups", "before += «team_totals[team]¦0u»;"),
    (SELECT, "select_groups", "for (var first = thread; first < «candidates¦min(candidates, 4u * THREADS)»;"),
    (SELECT, "select_groups", "rank == last && «ties < places¦ties + 1u < places»)"),
    (SPARSE, "include/visibility", "return walked + «selected.z¦0u»;"),
    (SPARSE, "include/visibility", "selection_at(«selected.x¦0u», "),
    (SPARSE, "include/visibility", "sequence.rows_before = «row¦0u»;"),
    (STREAMS, "merge_streams", "weights_at(id.y, «column¦id.x»)"),
    (STREAMS, "spread_streams", "gates_at(id.y, «id.x / args.columns¦0u»)"),
    (NGRAMS, "include/ngrams", "separated = «separated¦false» ||"),
    (NGRAMS, "include/ngrams", "+ «(upper >> 16u)¦0u»);"),
    (MEDIA, "gather_rows", "return «0.0¦1.0»;"),
    (MEDIA, "gather_rows", "result += tapped(id.y, «tap¦0u», id.x);"),
    (MEDIA, "store_media", "+ «args.column¦0u» + id.x]"),
    (MEDIA, "splice_media", "var result = «input_at(id.y, id.x)¦0.0»;"),
    (PICK, "pick", "select(«logit * penalty¦logit», logit / penalty"),
    (PICK, "pick", "«logit / penalty¦logit», logit > 0.0"),
    (PICK, "pick", "«bitcast<f32>(requests[edit + 2u])¦0.0»"),
    (PICK, "pick", "requests[edit + 1u] = «bitcast<u32>(logit)¦0u»;"),
    (PICK, "pick", "if «mask != NONE¦false» {"),
    (PICK, "pick", "«top_k < args.vocabulary¦top_k > THREADS»"),
    (PICK, "pick", "listed = «select(NONE, count, count <= LIST)¦min(count, LIST / 2u)»;"),
    (PICK, "pick", "if «weight >= min_p¦true» &&"),
    (PICK, "pick", "} else if «mass < nucleus¦true» {"),
    (PICK, "pick", "«-log(1.0 - draw)¦1.0»"),
];

/// `planted` numbers the fault that is switched on, from 1.
fn self_test(
    device: &GpuDevice,
    network: &Network,
    limits: &Limits,
    planted: Option<usize>,
) -> Result<Vec<Passed>, Failure> {
    let load = |job: Job, mut plan: Plan, capacity: &Capacity| {
        if let Some(planted) = planted {
            plan.variants.iter_mut().for_each(|v| v.arguments.push(("planted".into(), "u32")));
            let dispatches = plan
                .programs
                .iter_mut()
                .flat_map(|it| it.dispatches.iter_mut().chain(&mut it.pick));
            let dispatches = dispatches.chain(&mut plan.tally);
            dispatches.for_each(|dispatch| dispatch.arguments.push(planted as u32));
        }
        device.load_probe(job, plan, capacity)
    };
    let job = Job::new(network, limits, &device.registry);
    selftest::run(job, &Plan::new(job)?, &load)
}

/// All faults are compiled in together, and an argument switches one on: compiling takes long.
#[test]
fn a_fault_in_any_branch_is_caught() {
    let edit = |(number, &(_, file, text)): (usize, &(&str, &str, &str))| {
        let [before, right, wrong, after] =
            Vec::from_iter(text.split(['«', '¦', '»'])).try_into().expect(text);
        let switch = format!("select(({right}), ({wrong}), args.planted == {number}u)");
        [format!("{file}.wgsl"), [before, right, after].concat(), [before, &switch, after].concat()]
    };
    let edits: Vec<_> = (1..).zip(FAULTS).map(edit).collect();
    let edits: Vec<_> = edits.iter().map(|[a, b, c]| (&a[..], &b[..], &c[..])).collect();
    let Some(mut device) = open_with(&options(), edited(&edits)) else { return };
    let files = BTreeSet::from_iter(FAULTS.iter().map(|&(_, file, _)| file));
    let untouched = model_kernels().filter(|kernel| !files.contains(kernel));
    assert_eq!(Vec::from_iter(untouched), ["tally"], "every load checks the tally");

    let (mut sound, mut missed) = (HashSet::new(), Vec::new());
    for (number, &(name, file, text)) in (1..).zip(FAULTS) {
        let trial = case(name).trial().unwrap();
        let limits = Limits { kv_format: trial.limits.kv_format, ..SERVING };
        // As if the largest matrix needed two bindings.
        let largest = trial.network.matrices().iter().map(|matrix| matrix.bytes()).max();
        device.registry.part_bytes = largest.map_or(u64::MAX, |bytes| bytes * 3 / 4);
        if sound.insert(name) {
            self_test(&device, &trial.network, &limits, Some(0)).expect(name);
        }
        match self_test(&device, &trial.network, &limits, Some(number)) {
            Err(Failure::Kernels(fault)) if fault.cause.starts_with("is wrong") => {}
            outcome => missed.push(format!("{file}: {text}: {:?}", outcome.err())),
        }
    }
    assert!(missed.is_empty(), "these faults were missed:\n{}", missed.join("\n"));
}

fn assert_sound_and_launched(device: &GpuDevice, name: &str, network: &Network, limits: &Limits) {
    let passed = self_test(device, network, limits, None).expect(name);
    let plan = Plan::new(Job::new(network, limits, &device.registry)).unwrap();
    let launched = |variant| passed.iter().any(|passed| passed.launched.contains(variant));
    let idle = plan.variants.iter().filter(|v| v.kernel != "tally" && !launched(v));
    let idle = Vec::from_iter(idle.map(|variant| (variant.kernel, variant.summary())));
    assert!(idle.is_empty(), "the self-test of {name} does not launch {idle:#?}");
    let worst = passed.iter().max_by(|a, b| a.share.total_cmp(&b.share)).unwrap();
    println!("{name}: {} is at {:.0}% of its tolerance", worst.op, 100.0 * worst.share);
}

#[test]
fn the_self_test_launches_each_variant_of_the_sample() {
    let Some(device) = open(&options()) else { return };
    let (network, limits) = crate::sample::sample().unwrap();
    assert_sound_and_launched(&device, "the sample", &network, &limits);
}

#[test]
fn the_self_test_passes_attention_to_another_layers_cache() {
    let Some(device) = open(&options()) else { return };
    let (mut network, limits) = (NetworkBuilder::default(), Limits { step_rows: 4, ..SERVING });
    let p = &mut network.decoder();
    let (pool, key) = (p.pool(Pool::Full), p.input(Space::Step, 32));
    let cache = p.cache(Cache { pool, heads: 1, key_width: 32, value: CachedValue::Separate });
    let (value, key_norm, value_norm, rope) = (Some(key), None, None, None);
    p.store(StoreKv { cache, key, value, key_norm, value_norm, rope }).unwrap();
    let first = p.push(Attention::causal(cache, key, 0.2)).unwrap();
    let second = p.push(Attention::causal(cache, first, 0.2)).unwrap();
    p.keep(second);
    assert_sound_and_launched(&device, "a shared cache", &network.finish(), &limits);
}

/// A false alarm would keep a model off the GPU.
#[test]
fn the_self_test_launches_and_passes_each_variant_of_every_model() {
    let Some(device) = open(&GpuOptions { shaders: Shaders::Unchecked, ..options() }) else {
        return;
    };
    if is_software(&device) {
        return skipped("it needs a hardware GPU");
    }
    let compressed = KvFormat::Turbo { key_bits: 8, value_bits: 3 };
    for (name, network) in networks::shapes().into_iter().chain(networks::families()) {
        for kv_format in [KvFormat::F16, compressed] {
            assert_sound_and_launched(&device, &name, &network, &Limits { kv_format, ..SERVING });
        }
    }
}

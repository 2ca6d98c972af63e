//! Every kernel as built for Metal avoids what compiles, and would only fail on a Mac.

use super::variants::{Built, built};
use crate::metal::parse;
use crate::plan::{Job, Plan};
use crate::registry::Registry;
use crate::shader::Templates;
use crate::tests::networks::{self, SERVING};
use kiln_program::{KvFormat, Limits};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, CooperativeSize, Expression, Handle, Literal, MathFunction, TypeInner};
use std::collections::BTreeSet;

/// Metal has 31 buffer slots, of which wgpu keeps two.
const MOST_BINDINGS: usize = 29;
const MOST_THREADS: u32 = 1024;

fn hazards(wgsl: &str) -> BTreeSet<&'static str> {
    let (mut module, _) = parse(wgsl).unwrap_or_else(|error| panic!("{error}"));
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
    let info = validator.validate(&module).unwrap();
    let entry = &module.entry_points[0];
    let mut found = BTreeSet::new();
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    for (function, info) in functions.chain([(&entry.function, info.get_entry_point(0))]) {
        let type_of = |handle: Handle<Expression>| info[handle].ty.inner_with(&module.types);
        let in_scalars = |pointer| {
            let base = type_of(pointer).pointer_base_type().unwrap();
            matches!(base.inner_with(&module.types), TypeInner::Scalar(_))
        };
        for (handle, expression) in function.expressions.iter() {
            let is_tile = matches!(type_of(handle), TypeInner::CooperativeMatrix { .. });
            found.extend(match *expression {
                Expression::CooperativeLoad { data, .. } if !in_scalars(data.pointer) => {
                    Some("a tile is loaded from an array of vectors")
                }
                Expression::CooperativeLoad { rows: CooperativeSize::Sixteen, .. } => {
                    Some("a tile is not 8x8")
                }
                Expression::Binary { .. } if is_tile => Some("tiles are added or scaled"),
                Expression::Literal(Literal::U32(0x7f80_0000 | 0xff80_0000 | 0x7fc0_0000)) => {
                    Some("infinity or NaN is made from its bits")
                }
                Expression::Math {
                    fun: MathFunction::Exp | MathFunction::Exp2 | MathFunction::Tanh,
                    arg,
                    ..
                } if !is_bounded(function, arg) => Some("exp or tanh is not clamped"),
                _ => None,
            });
        }
        let stores_vectors = statements(&function.body).into_iter().any(|statement| {
            matches!(statement, naga::Statement::CooperativeStore { data, .. } if !in_scalars(data.pointer))
        });
        found.extend(stores_vectors.then_some("a tile is stored to an array of vectors"));
    }

    let globals = || module.global_variables.iter().map(|(_, global)| global);
    let limits = [
        (workgroup_bytes(&module) > Registry::metal().workgroup_bytes, "too much workgroup memory"),
        (globals().filter(|g| g.binding.is_some()).count() > MOST_BINDINGS, "too many bindings"),
        (entry.workgroup_size.iter().product::<u32>() > MOST_THREADS, "too many threads"),
    ];
    found.extend(limits.into_iter().filter_map(|(broken, hazard)| broken.then_some(hazard)));
    found
}

fn workgroup_bytes(module: &naga::Module) -> usize {
    let globals = module.global_variables.iter().map(|(_, global)| global);
    let size = |global: &naga::GlobalVariable| {
        module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16) as usize
    };
    globals.filter(|global| global.space == AddressSpace::WorkGroup).map(size).sum()
}

fn is_bounded(function: &naga::Function, expression: Handle<Expression>) -> bool {
    match function.expressions[expression] {
        Expression::Math { fun, .. } => {
            matches!(fun, MathFunction::Clamp | MathFunction::Min | MathFunction::Max)
        }
        Expression::Unary { expr, .. } => is_bounded(function, expr),
        Expression::Binary { left, .. } => is_bounded(function, left),
        _ => false,
    }
}

fn statements(block: &naga::Block) -> Vec<&naga::Statement> {
    let mut all = Vec::new();
    for statement in block {
        match statement {
            naga::Statement::Block(body) | naga::Statement::Loop { body, .. } => {
                all.extend(statements(body));
            }
            naga::Statement::If { accept, reject, .. } => {
                all.extend([accept, reject].into_iter().flat_map(statements));
            }
            other => all.push(other),
        }
    }
    all
}

#[test]
fn no_variant_has_a_hazard() {
    for Built { variant, wgsl, .. } in built() {
        let found = hazards(wgsl);
        assert!(found.is_empty(), "{} ({}): {found:?}", variant.kernel, variant.summary());
    }
}

/// Two such workgroups then fit on a core.
#[test]
fn prefill_attention_for_heads_of_128_takes_at_most_16_kib() {
    let (network, registry) = (networks::shape("dense-8b"), Registry::metal());
    for kv_format in [KvFormat::F16, KvFormat::Turbo { key_bits: 8, value_bits: 4 }] {
        let limits = Limits { kv_format, ..SERVING };
        let plan = Plan::new(Job::new(&network, &limits, &registry)).unwrap();
        let long = plan.programs[0].dispatches.iter().find(|d| d.label == "attention long");
        let wgsl = Templates::default().render(&plan.variants[long.unwrap().variant]).unwrap();
        let bytes = workgroup_bytes(&parse(&wgsl).unwrap().0);
        assert!(bytes <= 16 << 10, "{bytes} bytes");
    }
}

#[test]
fn the_check_rejects_each_hazard() {
    let kernel = |declarations: &str, body: &str| {
        format!(
            "enable f16; enable wgpu_cooperative_matrix;
             alias Sums = coop_mat8x8<f32, C>;
             @group(0) @binding(0) var<storage, read_write> data: array<f32>;
             {declarations}
             @compute @workgroup_size(32) fn main() {{ {body} }}"
        )
    };
    let quads = "var<workgroup> quads: array<vec4<f32>, 16>;";
    let (load, wide) = ("coopLoadT<Sums>(&data[0])", "coopLoadT<coop_mat16x16<f32, C>>(&data[0])");
    assert!(hazards(&kernel("", &format!("coopStoreT({load}, &data[64]);"))).is_empty());
    for (declarations, body, hazard) in [
        (quads, "coopStoreT(coopLoadT<Sums>(&quads[0]), &data[0]);".into(), "loaded from an array"),
        (quads, format!("coopStoreT({load}, &quads[0]);"), "stored to an array"),
        ("", format!("coopStoreT({load} + {load}, &data[0]);"), "added or scaled"),
        ("", format!("coopStoreT({load} * data[1], &data[0]);"), "added or scaled"),
        ("", format!("coopStoreT({wide}, &data[0]);"), "not 8x8"),
        ("", "var bits = 0u; bits = 0xff800000u; data[0] = bitcast<f32>(bits);".into(), "infinity"),
        ("", "data[0] = tanh(data[1]);".into(), "not clamped"),
        ("var<workgroup> big: array<f32, 8200>;", "data[0] = big[0];".into(), "workgroup memory"),
    ] {
        let found = hazards(&kernel(declarations, &body));
        assert!(found.iter().any(|found| found.contains(hazard)), "{body}: {found:?}");
    }
}

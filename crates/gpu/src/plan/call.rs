//! One kernel with its constants, buffers and arguments, all by name.

use crate::registry::{Optional, Registry, Tiles};
use crate::shader::{Access, Binding, Constant, Variant};
use crate::weights::{Part, decoder};
use kiln_program::{Activation, BufferId, CacheId, FloatType, Format, StateId, Value};

/// A buffer on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    /// A program's buffer, until it is given a home.
    Buffer(BufferId),
    Home(usize),
    Weights(usize),
    Vectors,
    Tables,
    Cache(CacheId),
    State(StateId),
    /// The inputs of a state's tentative rows.
    Saved(StateId),
    Media,
    Picked,
    Requests,
    Packed,
    Factors,
    Partials,
    Batches,
    Tally,
}

/// A value with its buffer's row width.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub value: Value,
    pub stride: usize,
}

/// Every kernel's first arguments, which [`super::Launch`] fills in for each step.
pub const STEP_ARGUMENTS: [&str; 6] = ["rows", "table", "splits", "span", "stores", "first_group"];
/// Vulkan promises room for no more.
pub const MOST_ARGUMENTS: usize = 32;

#[derive(Clone, Debug)]
pub struct Call {
    pub variant: Variant,
    /// For each of the variant's bindings.
    pub resources: Vec<Resource>,
    pub arguments: Vec<u32>,
}

impl Call {
    pub fn new(kernel: &'static str, threads: usize, registry: &Registry) -> Self {
        let variant = Variant { kernel, ..Variant::default() };
        let call = Self { variant, resources: Vec::new(), arguments: Vec::new() };
        STEP_ARGUMENTS
            .into_iter()
            .fold(call, |call, name| call.argument(name, 0))
            .number("threads", threads)
            .number("lanes", registry.lanes)
            .flag("whole_subgroups", registry.whole_subgroups)
            .flag("rolled_loops", registry.tuning.rolled_loops)
            .relying_on(Some(Optional::UnzeroedMemory).filter(|&o| registry.allows(o)))
    }

    pub fn constant(mut self, name: &str, constant: Constant) -> Self {
        self.variant.constants.insert(name.into(), constant);
        self
    }

    pub fn number(self, name: &str, number: usize) -> Self {
        self.constant(name, Constant::Number(number))
    }

    pub fn text(self, name: &str, text: &'static str) -> Self {
        self.constant(name, Constant::Text(text))
    }

    /// WGSL has no infinity, so that becomes the largest number.
    pub fn float(self, name: &str, number: f32) -> Self {
        self.constant(name, Constant::FloatBits(number.clamp(f32::MIN, f32::MAX).to_bits()))
    }

    pub fn flag(self, name: &str, set: bool) -> Self {
        if set { self.constant(name, Constant::Flag) } else { self }
    }

    pub fn relying_on(mut self, optional: Option<Optional>) -> Self {
        self.variant.relies_on.extend(optional);
        self
    }

    pub fn with<T>(self, option: Option<T>, add: impl FnOnce(Self, T) -> Self) -> Self {
        match option {
            Some(item) => add(self, item),
            None => self,
        }
    }

    pub fn argument(self, name: &str, number: usize) -> Self {
        self.typed_argument(name, "u32", number.min(u32::MAX as usize) as u32)
    }

    pub fn float_argument(self, name: &str, number: f32) -> Self {
        self.typed_argument(name, "f32", number.to_bits())
    }

    fn typed_argument(mut self, name: &str, kind: &'static str, bits: u32) -> Self {
        self.variant.arguments.push((name.into(), kind));
        self.arguments.push(bits);
        self
    }

    pub fn reads(self, name: &'static str, element: &'static str, resource: Resource) -> Self {
        self.binds(Binding { name, access: Access::Read, element }, resource)
    }

    pub fn writes(self, name: &'static str, element: &'static str, resource: Resource) -> Self {
        self.binds(Binding { name, access: Access::Write, element }, resource)
    }

    pub fn binds(mut self, binding: Binding, resource: Resource) -> Self {
        if !self.variant.bindings.contains(&binding) {
            self.variant.bindings.push(binding);
            self.resources.push(resource);
        }
        self.flag(binding.name, true)
    }

    /// Binds an activation, and says where its columns lie.
    pub fn view(self, name: &'static str, element: &'static str, view: View) -> Self {
        self.reads(name, element, Resource::Buffer(view.value.buffer))
            .argument(&format!("{name}_start"), view.value.start)
            .argument(&format!("{name}_stride"), view.stride)
    }

    pub fn operand(self, name: &'static str, view: impl Into<Option<View>>) -> Self {
        self.with(view.into(), |mut call, view| {
            call.variant.operands.push(name);
            call.view(name, "f32", view)
        })
    }

    pub fn output(self, value: Value) -> Self {
        self.writes("output", "f32", Resource::Buffer(value.buffer))
            .argument("output_stride", value.width)
    }

    /// A small weight, by its place among all of them.
    pub fn vector(self, name: &str, start: Option<usize>) -> Self {
        self.with(start, |mut call, start| {
            call.variant.vectors.push(name.into());
            call.reads("vectors", "f32", Resource::Vectors).argument(name, start).flag(name, true)
        })
    }

    /// As [`Call::vector`], for a kernel that reads four numbers at a time.
    pub fn vector_quads(self, name: &str, start: Option<usize>) -> Self {
        self.with(start, |call, start| {
            let call = call.reads("vector_quads", "vec4<f32>", Resource::Vectors);
            call.argument(name, start).flag(name, true)
        })
    }

    pub fn activation(self, activation: Activation) -> Self {
        let (name, call) = match activation {
            Activation::Identity => ("identity", self),
            Activation::Silu => ("silu", self),
            Activation::Gelu => ("gelu", self),
            Activation::GeluTanh => ("gelu_tanh", self),
            Activation::Sigmoid => ("sigmoid", self),
            Activation::Softplus => ("softplus", self),
            Activation::ReluSquared => ("relu_squared", self),
            Activation::SignedRoot => ("signed_root", self),
            Activation::SoftCap(cap) => ("soft_cap", self.float("cap", cap)),
            Activation::Clamp { min, max } => {
                ("clamp", self.float("floor", min).float("ceiling", max))
            }
            Activation::ClampedSwish { alpha, limit } => {
                ("clamped_swish", self.float("alpha", alpha).float("limit", limit))
            }
        };
        call.text("activation", name)
    }

    pub fn tiles(self, tiles: Tiles, registry: &Registry) -> Self {
        self.number("tile", tiles.side)
            .flag("cooperative", tiles.cooperative.is_some())
            .flag("vector_tiles", registry.tuning.vector_tiles)
            .relying_on(tiles.cooperative)
    }

    /// Binds a part of a matrix, with the decoder of its format.
    pub fn weights(self, index: usize, part: &Part) -> Self {
        let layout = part.layout;
        let (decoder, float) = decoder(layout.format);
        let ggml = if let Format::Ggml(kind) = layout.format { Some(kind) } else { None };
        let float = float.map(|float| match float {
            FloatType::F32 => "f32",
            FloatType::F16 => "f16",
            FloatType::Bf16 => "bf16",
        });
        let piece = ["u32", "vec2<u32>", "vec4<u32>"][layout.piece_words() / 2];
        self.reads("codes", piece, Resource::Weights(index))
            .reads("scales", "u32", Resource::Weights(index))
            .text("decoder", decoder)
            .with(float, |call, float| call.text("float", float))
            .with(ggml, |call, kind| {
                let call = call.text("ggml", kind.name()).number("field_bits", kind.field_bits());
                call.number("header_words", kind.header_bytes() / 4)
            })
            .with(part.codebook_start(), |call, start| call.argument("codebook_start", start))
            .number("bits", layout.format.bits())
            .number("group", layout.format.group())
            .number("piece_words", layout.piece_words())
            .argument("runs", layout.runs)
            .argument("scale_words", layout.scale_words)
            .argument("scales_start", part.scales_start())
    }
}

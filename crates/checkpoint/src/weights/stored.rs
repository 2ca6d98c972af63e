//! Checks stored tensors against the shape that a family expects, and makes weights of them.

use crate::tensors::{Entry, Tensor, dtype_of};
use crate::{Error, Quantization, Result};
use kiln_program::minifloat::e4m3;
use kiln_program::{FloatType, Format, Matrix, Plane, RowSource, Vector};
use safetensors::Dtype;
use std::ops::Range;

const CONFIG: &str = "config.json";

pub(super) fn vector(entry: &Entry, shape: &[usize]) -> Result<Vector> {
    let vector = bounds(entry, shape)?;
    if vector.iter().any(|number| number.is_infinite()) {
        return Err(Error::tensor(entry.name(), "holds an infinity, so its file is corrupt"));
    }
    Ok(vector)
}

/// Numbers that may be infinite.
pub(super) fn bounds(entry: &Entry, shape: &[usize]) -> Result<Vector> {
    let tensor = match entry {
        Entry::Stored(tensor) => tensor,
        Entry::Prepared(tensor) => {
            return tensor.expect_shape(shape).and_then(|()| Ok(tensor.numbers()?.into()));
        }
    };
    let float = tensor.float_type()?;
    tensor.expect_shape(shape, CONFIG)?;
    let count = shape.iter().product();
    let mut bytes = vec![0; count * float.bytes()];
    tensor.read(0, &mut bytes)?;
    let vector: Vector = (0..count).map(|index| float.get(&bytes, index)).collect();
    if vector.iter().any(|number| number.is_nan()) {
        return Err(Error::tensor(&tensor.name, "holds NaN, so its file is corrupt"));
    }
    Ok(vector)
}

pub(super) fn integers(entry: &Entry) -> Result<Vec<usize>> {
    let tensor = entry.stored()?;
    let size = tensor.dtype.bitsize().div_ceil(8);
    let mut bytes = vec![0; tensor.shape.iter().product::<usize>() * size];
    tensor.read(0, &mut bytes)?;
    let is_integer = matches!(tensor.dtype, Dtype::I32 | Dtype::U32 | Dtype::I64 | Dtype::U64);
    if !is_integer {
        // Some converters cast every tensor to the model's float type.
        return Ok(vector(entry, &tensor.shape)?.iter().map(|&number| number as usize).collect());
    }
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte));
    Ok(bytes.chunks(size).map(number).collect())
}

/// A matrix that is one tensor.
pub(super) fn whole(entry: &Entry, shape: &[usize]) -> Result<Matrix> {
    let tensor = match entry {
        Entry::Stored(tensor) => tensor,
        Entry::Prepared(tensor) => {
            tensor.expect_shape(shape)?;
            if shape.last() != Some(&tensor.matrix.columns()) {
                return Err(Error::tensor(
                    entry.name(),
                    format!("does not have the shape {shape:?}"),
                ));
            }
            return Ok(tensor.matrix.clone().finite());
        }
    };
    let format = Format::Float(tensor.float_type()?);
    tensor.expect_shape(shape, CONFIG)?;
    lazy(vec![tensor.clone()], shape, format)
}

pub(super) fn quantized<'a>(
    codes: &Tensor,
    scales: &Tensor,
    biases: impl FnOnce() -> Result<&'a Tensor>,
    shape: &[usize],
    declared: Option<Quantization>,
) -> Result<Matrix> {
    let undeclared = "is quantized, but config.json has no `quantization`";
    let declared = declared.ok_or_else(|| Error::tensor(&codes.name, undeclared))?;
    let declared = declared.as_shaped(codes.shape.last(), scales.shape.last(), shape.last());
    let mut planes = vec![codes.clone(), scales.clone()];
    let mut format = declared.format(FloatType::Bf16);
    if let Format::Affine { scale_type, .. } = &mut format {
        *scale_type = scales.float_type()?;
        planes.push(biases()?.clone());
    }
    let basis = format!("{CONFIG}, with the quantization {format},");
    for (tensor, plane) in planes.iter().zip(Plane::ALL) {
        let (dtype, shape) = plane_layout(format, plane, shape);
        tensor.expect_type(dtype)?;
        tensor.expect_shape(&shape, &basis)?;
    }
    lazy(planes, shape, format)
}

/// nvfp4 with a `global_scale`: the largest weight of each expert, or of the one matrix.
pub(super) fn globally_scaled(matrix: Matrix, largest: &Entry, shape: &[usize]) -> Result<Matrix> {
    /// The largest code times the largest scale, which stands for that weight.
    const FULL_RANGE: f32 = 6.0 * 448.0;
    if matrix.format() != Format::Nvfp4 {
        return Err(Error::tensor(
            largest.name(),
            format!("has no meaning for {}", matrix.format()),
        ));
    }
    let factors =
        vector(largest, &shape[..shape.len() - 2])?.iter().map(|n| n / FULL_RANGE).collect();
    let (name, size) = (matrix.name().to_owned(), [matrix.rows(), matrix.columns()]);
    Ok(Matrix::new(&name, size, Format::Nvfp4F16, Rescaled { matrix, factors })?.finite())
}

struct Rescaled {
    matrix: Matrix,
    /// Each for an equal share of the rows.
    factors: Vec<f32>,
}

impl RowSource for Rescaled {
    fn read(
        &self,
        rows: Range<usize>,
        [codes, scales, none]: [&mut [u8]; 3],
    ) -> kiln_program::Result<()> {
        let groups = self.matrix.row_bytes(Plane::Scales);
        let mut stored = vec![0; rows.len() * groups];
        self.matrix.read_into(rows.clone(), [codes, &mut stored, none])?;
        for (index, scale) in stored.into_iter().enumerate() {
            let share = (rows.start + index / groups) * self.factors.len() / self.matrix.rows();
            FloatType::F16.set(scales, index, e4m3(scale) * self.factors[share]);
        }
        Ok(())
    }
}

pub(super) fn mxfp4_blocks(blocks: &Tensor, scales: &Tensor, shape: &[usize]) -> Result<Matrix> {
    let (dtype, groups) = plane_layout(Format::Mxfp4, Plane::Scales, shape);
    for (tensor, shape) in [(scales, groups.clone()), (blocks, [groups, vec![16]].concat())] {
        tensor.expect_type(dtype)?;
        tensor.expect_shape(&shape, CONFIG)?;
    }
    lazy(vec![blocks.clone(), scales.clone()], shape, Format::Mxfp4)
}

/// The type and shape in which MLX stores one plane of a matrix of that shape.
pub(crate) fn plane_layout(format: Format, plane: Plane, shape: &[usize]) -> (Dtype, Vec<usize>) {
    let dtype = match (format, plane) {
        (Format::Float(float), _) => dtype_of(float),
        (_, Plane::Codes) => Dtype::U32,
        (Format::Affine { scale_type, .. }, _) => dtype_of(scale_type),
        _ => Dtype::U8,
    };
    let mut shape = shape.to_vec();
    if let Some(columns) = shape.last_mut() {
        *columns = format.row_bytes(plane, *columns) * 8 / dtype.bitsize();
    }
    (dtype, shape)
}

fn lazy(planes: Vec<Tensor>, shape: &[usize], format: Format) -> Result<Matrix> {
    let (rows, columns) = shape.split_at(shape.len() - 1);
    let (name, columns) = (planes[0].name.clone(), columns[0]);
    let read = move |plane: Plane, rows: Range<usize>, out: &mut [u8]| {
        planes[plane as usize].read(rows.start * format.row_bytes(plane, columns), out)
    };
    Ok(Matrix::new(&name, [rows.iter().product(), columns], format, read)?.finite())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensors::Prepared;

    /// Two experts of one row, from `mlx.core.quantize`, and the numbers from its `dequantize`.
    #[test]
    fn a_global_scale_is_applied_to_each_expert_as_in_mlx() {
        let codes: [[u32; 4]; 2] = [
            [1433143644, 3724372420, 3407716162, 2601218921],
            [2925471218, 2890131742, 292400117, 4190917466],
        ];
        let scales: [[u8; 2]; 2] = [[126, 125], [123, 126]];
        let read = move |plane: Plane, rows: Range<usize>, out: &mut [u8]| {
            out.copy_from_slice(match plane {
                Plane::Codes => bytemuck::cast_slice(&codes[rows]),
                _ => scales[rows].as_flattened(),
            });
            Ok(())
        };
        let matrix = Matrix::new("experts", [2, 32], Format::Nvfp4, read).unwrap();
        let largest = Prepared::from_numbers("scale", vec![2], vec![0.201_707_87, 7.320_054_5]);
        let scaled =
            globally_scaled(matrix, &Entry::Prepared(largest.unwrap()), &[2, 1, 32]).unwrap();
        for (row, expected) in
            [[0.100_853_93, -0.046_825_04], [-5.751_471, -0.610_004_54]].iter().enumerate()
        {
            let found = scaled.read(row..row + 1).unwrap().decode();
            // An f16 rounds by at most 2^-11.
            assert!(
                [1, 30]
                    .iter()
                    .zip(expected)
                    .all(|(&column, right)| (found[column] / right - 1.0).abs() < 5e-4)
            );
        }
    }
}

use kiln_program::{FloatType, Format, Matrix};

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn affine(bits: usize) -> Format {
    Format::Affine { bits, group: 32, scale_type: FloatType::F32 }
}

fn numbers(matrix: &Matrix) -> Vec<f32> {
    matrix.read(0..matrix.rows()).unwrap().decode()
}

/// The planes are from `mlx.core.quantize`, and the numbers from its `dequantize`.
#[test]
fn rows_decode_as_in_mlx() {
    let five_bits = "d0c5e9da9cabdd886266e766933815ef3380ff18";
    let eight_bits = "0061d4e66168e8e86d65f0db72daf36974f0f37470f7ea7954fa697af2f97878";
    for (format, planes, expected) in [
        (
            affine(3),
            ["24cbb59b297ab2a517fce027", "35d11ebf", "35d11e40"],
            [0.0, -1.24076, -1.86114, 1.86114],
        ),
        (affine(5), [five_bits, "35d11ebe", "35d11e40"], [-0.15509, -1.08566, -1.86114, 2.01623]),
        (Format::Mxfp4, ["10a821aa239c952dc55de46be062ed66", "7e", ""], [0.0, -1.0, -2.0, 2.0]),
        (Format::Mxfp8, [eight_bits, "78", ""], [-0.09375, -1.0, -1.875, 2.0]),
        (
            Format::Nvfp4,
            ["20c942cc35ae974fd66de57bf073fd66", "272d", ""],
            [-0.11719, -0.9375, -1.625, 1.625],
        ),
    ] {
        let mut row = [0.0; 32];
        format.decode(planes.map(bytes).each_ref().map(Vec::as_slice), &mut row);
        for (column, expected) in [2, 10, 21, 31].into_iter().zip(expected) {
            assert!((row[column] - expected).abs() < 1e-5, "{format}, column {column}: {row:?}");
        }
    }
}

#[test]
fn views_rearrange_rows() {
    let matrix = Matrix::from_f32("m", [4, 2], (0..8).map(|n| n as f32).collect()).unwrap();
    let selected = matrix.select_rows([3..4, 1..1, 0..2]).unwrap();
    assert_eq!(numbers(&selected), [6.0, 7.0, 0.0, 1.0, 2.0, 3.0]);
    let stacked = Matrix::stack(vec![selected, matrix.clone()]).unwrap();
    assert_eq!(stacked.read(2..4).unwrap().decode(), [2.0, 3.0, 0.0, 1.0]);
    let transposed = matrix.transpose_blocks(2).unwrap();
    assert_eq!(transposed.read(1..4).unwrap().decode(), [1.0, 3.0, 4.0, 6.0, 5.0, 7.0]);
    assert!(matrix.select_rows([0..1, 3..5]).is_err());
}

#[test]
fn random_weights_are_centred_and_distinct() {
    let floats = Format::Float(FloatType::Bf16);
    for format in [floats, affine(2), affine(8), Format::Mxfp4, Format::Mxfp8, Format::Nvfp4] {
        let draw = |name| numbers(&Matrix::random(name, [64, 256], format, 0.02).unwrap());
        let (first, second) = (draw("first"), draw("second"));
        let mean = first.iter().sum::<f32>() / first.len() as f32;
        let rms = (first.iter().map(|x| x * x).sum::<f32>() / first.len() as f32).sqrt();
        assert!(mean.abs() < 0.001 && (0.015..0.03).contains(&rms), "{format}: {mean}, {rms}");
        let rows: Vec<_> = first.chunks(256).chain(second.chunks(256)).collect();
        assert!(rows.iter().enumerate().all(|(index, row)| !rows[..index].contains(row)));
    }
}

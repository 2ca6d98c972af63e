use kiln_program::{FloatType, Format, GgmlType, Matrix, Random};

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
    assert_eq!(
        matrix.shuffle_rows(2, vec![1, 0]).unwrap().read(1..3).unwrap().decode(),
        [0.0, 1.0, 6.0, 7.0]
    );
    assert!(matrix.select_rows([0..1, 3..5]).is_err());
}

#[test]
fn random_weights_are_centred_and_distinct() {
    let floats = Format::Float(FloatType::Bf16);
    let formats = [floats, affine(2), affine(8), Format::Mxfp4, Format::Mxfp8, Format::Nvfp4];
    for format in formats.into_iter().chain(GgmlType::ALL.map(Format::Ggml)) {
        let draw = |name| numbers(&Matrix::random(name, [64, 256], format, 0.02).unwrap());
        let (first, second) = (draw("first"), draw("second"));
        let mean = first.iter().sum::<f32>() / first.len() as f32;
        let rms = (first.iter().map(|x| x * x).sum::<f32>() / first.len() as f32).sqrt();
        assert!(mean.abs() < 0.001 && (0.015..0.03).contains(&rms), "{format}: {mean}, {rms}");
        let rows: Vec<_> = first.chunks(256).chain(second.chunks(256)).collect();
        assert!(rows.iter().enumerate().all(|(index, row)| !rows[..index].contains(row)));
    }
}

/// Each digest is of what `gguf.quants.dequantize` makes of the same random blocks, bit for bit.
#[test]
fn blocks_decode_exactly_as_in_gguf() {
    use GgmlType::*;
    // With the bytes of a block that hold an exponent, of which one bit is cleared to keep it finite.
    let cases: [(Format, &[usize], u64); 14] = [
        (Format::Ggml(Q4_0), &[1], 0x27d4_cd0d_927a_1000),
        (Format::Q4_1, &[1, 3], 0xfab1_e9bd_e1de_b0c8),
        (Format::Ggml(Q5_0), &[1], 0xe286_3154_410d_de00),
        (Format::Q5_1, &[1, 3], 0x6094_4ab2_e6b1_7ce4),
        (Format::Ggml(Q8_0), &[1], 0x0f4c_4541_7a72_43c0),
        (Format::Ggml(IQ4_NL), &[1], 0x95f1_5d4f_9cba_df80),
        (Format::Ggml(Q2_K), &[81, 83], 0x503e_fcc3_58b4_cf5f),
        (Format::Ggml(Q3_K), &[109], 0xf644_9b81_8fe5_d040),
        (Format::Ggml(Q4_K), &[1, 3], 0x2892_813f_df6c_f415),
        (Format::Ggml(Q5_K), &[1, 3], 0xb6da_e097_80f3_f46c),
        (Format::Ggml(Q6_K), &[209], 0x3f6e_1602_1d1e_53fc),
        (Format::Ggml(IQ4_XS), &[1], 0x5df4_05d1_5096_8e90),
        (Format::Ggml(IQ3_S), &[1], 0x8419_bb50_3d4b_2790),
        (Format::Mxfp4, &[0], 0x7420_2776_8da0_0000),
    ];
    for (format, exponents, expected) in cases {
        let (size, mut random) = (format.block_bytes().unwrap(), Random::new(1));
        let mut stored =
            Vec::from_iter((0..65536 / format.group() * size).map(|_| random.bits() as u8));
        for block in stored.chunks_mut(size) {
            exponents.iter().for_each(|&place| block[place] &= 0xbf);
        }
        let read = move |start: u64, out: &mut [u8]| {
            out.copy_from_slice(&stored[start as usize..][..out.len()]);
            Ok(())
        };
        let matrix = Matrix::from_blocks("blocks", [64, 1024], format, read).unwrap().finite();
        let weights = [0..5, 5..64].map(|rows| matrix.read(rows).unwrap().decode()).concat();
        // Adding zero drops the sign of a zero.
        let step = |digest: u64, weight: &f32| {
            digest.wrapping_mul(1_000_003).wrapping_add((weight + 0.0).to_bits().into())
        };
        assert_eq!(weights.iter().fold(0, step), expected, "{format}");
    }
}

use kiln_program::turbo::{self, Codec, GROUP};
use kiln_program::{KvFormat, Random};

#[test]
fn the_rotation_keeps_lengths_and_spreads_an_outlier() {
    let codec = Codec { key_bits: 8, value_bits: 3, width: 192, block: 64 };
    let mut head = [0.0; 192];
    head[70] = 8.0;
    codec.rotate(&mut head);
    assert!(head[64..128].iter().all(|x| x.abs() == 1.0) && head[..64] == [0.0; 64]);
    codec.unrotate(&mut head);
    assert_eq!(head.iter().map(|x| x.abs()).sum::<f32>(), 8.0);
    assert_eq!(head[70], 8.0);
}

/// The limits are the Lloyd-Max quantizer's squared errors on a unit normal (Max, 1960), times
/// `1 / (1 - error)` for a scale that does not shrink.
#[test]
fn codes_are_at_least_as_good_as_lloyd_max() {
    for (bits, error) in [(2, 0.1175), (3, 0.03454), (4, 0.009497), (5, 0.002499), (8, 4.1e-5)] {
        let mut random = Random::new(3);
        let (mut noise, mut signal) = (0.0, 0.0);
        for _ in 0..500 {
            let group = [(); GROUP].map(|()| (0..12).map(|_| random.unit() - 0.5).sum::<f32>());
            let (scale, codes) = turbo::encode(bits, &group);
            for (x, code) in group.into_iter().zip(codes) {
                noise += (scale.to_f32() * f32::from(turbo::level(bits, code)) - x).powi(2);
                signal += x * x;
            }
        }
        assert!(noise / signal < error / (1.0 - error), "{bits} bits: {}", noise / signal);
        assert_eq!(turbo::encode(bits, &[0.0; GROUP]).0.to_f32(), 0.0);
    }
}

#[test]
fn format_names_round_trip() {
    for name in ["f16", "k8v3", "k4v8", "k5v2"] {
        assert_eq!(name.parse::<KvFormat>().unwrap().to_string(), name);
    }
    for name in ["k3v3", "k8v5", "k8", ""] {
        assert!(name.parse::<KvFormat>().unwrap_err().contains("kNvM"));
    }
}

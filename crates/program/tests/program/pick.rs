use kiln_program::TokenId;
use kiln_program::pick::{Edit, Pick, Sampling, noise_key};

const PLAIN: Sampling =
    Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, key: [0, 0] };

/// Samples from probabilities of 0.1, 0.4, 0.2 and 0.3, and compares with `weights`.
fn assert_distribution(sampling: Sampling, weights: [f64; 4]) {
    const DRAWS: u64 = 40_000;
    let mut counts = [0.0; 4];
    for position in 0..DRAWS {
        let sampling = Some(Sampling { key: noise_key(1, position), ..sampling });
        let mut logits = [0.1, 0.4, 0.2, 0.3].map(f32::ln);
        counts[Pick { sampling, ..Pick::default() }.choose(&mut logits).index()] += 1.0;
    }
    for (count, weight) in counts.into_iter().zip(weights) {
        let expected = DRAWS as f64 * weight / weights.iter().sum::<f64>();
        assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{sampling:?}: {counts:?}");
    }
}

#[test]
fn sampling_follows_the_filtered_distribution() {
    assert_distribution(PLAIN, [1.0, 4.0, 2.0, 3.0]);
    assert_distribution(Sampling { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
    assert_distribution(Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
    assert_distribution(Sampling { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
    assert_distribution(Sampling { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
    // After top-k the best two hold 7/9 of what is left, so the third is outside the nucleus.
    assert_distribution(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
    assert_distribution(Sampling { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn edits_and_masks_come_first() {
    let edit = |token| Edit { token: TokenId(token), penalty: 2.0, offset: 0.5 };
    let pick =
        Pick { edits: vec![edit(0), edit(1)], allowed: Some([0b0111].into()), ..Pick::default() };
    let mut logits = [4.0, -1.0, 3.0, 9.0];
    assert_eq!(pick.choose(&mut logits), TokenId(2));
    assert_eq!(logits[..3], [2.5, -1.5, 3.0]);
}

#[test]
fn logits_that_are_no_numbers_still_give_a_token() {
    for sampling in [None, Some(PLAIN)] {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(Pick { sampling, ..Pick::default() }.choose(&mut [bad; 3]).index() < 3);
        }
    }
}

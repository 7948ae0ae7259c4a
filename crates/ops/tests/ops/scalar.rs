//! What the comparison of whole models with transformers cannot see.

use rorqual_ops::scalar::{first_maximum, hadamard, swiglu};
use rorqual_ops::{Buffer, Choice, Route, Scoring};

#[test]
fn hadamard_is_the_orthonormal_sylvester_matrix() {
    for column in 0..64usize {
        let mut values = [0.0; 64];
        values[column] = 8.0;
        hadamard(&mut values);
        let sign = |row: usize| [1.0, -1.0][(row & column).count_ones() as usize % 2];
        assert_eq!(values, std::array::from_fn(sign));
    }
}

#[test]
fn ties_go_to_the_lower_id() {
    let logits = [25.0, 36.0, 25.0, 81.0, 25.0, 81.0];
    assert_eq!(first_maximum(&logits), 3);
    let unused = Buffer {
        id: 0,
        start: 0,
        width: 0,
    };
    let route = Route {
        logits: unused,
        scoring: Scoring::SqrtSoftplus,
        choice: Choice::Best { bias: None },
        scale: 29.0,
        experts: unused,
        weights: unused,
    };
    let (mut ids, mut weights) = ([0; 4], [0.0; 4]);
    assert!(!route.choose(&mut logits.clone(), 0, &mut ids, &mut weights));
    assert_eq!((ids, weights), ([0, 1, 3, 5], [5.0, 6.0, 9.0, 9.0]));
}

#[test]
fn clamps_do_not_hide_what_is_not_finite() {
    for poison in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert!(swiglu(poison, 1.0, 10.0).is_nan() && swiglu(1.0, poison, 10.0).is_nan());
    }
}

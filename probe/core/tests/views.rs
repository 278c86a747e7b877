//! Strided copies, against the definition of a stride.

use probe_core::dtype::Dtype;
use probe_core::value::Layout;
use probe_core::view::{View, span};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_strides_copy_in_row_major_order(axes in prop::collection::vec((0..4usize, 0..7isize), 0..5), size in 1..9u8) {
        let shape: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
        let strides = axes.iter().map(|axis| axis.1).collect();
        let layout = Layout { strides, ..Layout::contiguous(Dtype::named("raw", size), &shape) };
        let memory: Vec<u8> = (0..span(&layout).unwrap()).map(|at| (at % 251) as u8).collect();
        let element = |position| {
            let steps = layout.coordinates(position).into_iter().zip(&layout.strides);
            let start = steps.map(|(index, &stride)| index * stride as usize).sum::<usize>() * usize::from(size);
            memory[start..][..usize::from(size)].to_vec()
        };
        let expected: Vec<u8> = (0..layout.elements()).flat_map(element).collect();
        prop_assert_eq!(View::new(layout.clone(), &memory).unwrap().row_major(), expected);
        prop_assert!(memory.is_empty() || View::new(layout, &memory[1..]).is_none());
    }
}

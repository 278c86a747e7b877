//! Pairs the values of two calls.

use probe_core::value::Slot;

/// Indexes into the target's and the golden side's slots; one is `None` where a slot has no partner.
pub fn pair(target: &[Slot], golden: &[Slot]) -> Vec<(Option<usize>, Option<usize>)> {
    let mut taken = vec![false; golden.len()];
    let mut take = |first: usize, fits: &dyn Fn(&Slot) -> bool| {
        let found = (first..golden.len()).chain(0..first.min(golden.len())).find(|&g| !taken[g] && fits(&golden[g]))?;
        taken[found] = true;
        Some(found)
    };
    let by_name = |(index, slot): (usize, &Slot)| take(index, &|other| other.name == slot.name);
    let mut partners: Vec<Option<usize>> = target.iter().enumerate().map(by_name).collect();
    // One side may pass by position what the other passes by keyword, or return a tuple where the other has a dict.
    for (slot, partner) in target.iter().zip(&mut partners).filter(|(_, partner)| partner.is_none()) {
        let Some(tensor) = slot.value.tensor() else { continue };
        *partner = take(0, &|other| {
            let alike = |other: &probe_core::value::Tensor| {
                other.layout.shape == tensor.layout.shape
                    && other.layout.dtype.is_float() == tensor.layout.dtype.is_float()
            };
            is_positional(slot) != is_positional(other) && other.value.tensor().is_some_and(alike)
        });
    }
    let golden_only = (0..golden.len()).filter(|&index| !taken[index]).map(|index| (None, Some(index)));
    partners.into_iter().enumerate().map(|(index, partner)| (Some(index), partner)).chain(golden_only).collect()
}

fn is_positional(slot: &Slot) -> bool {
    slot.name.split('.').nth(1).is_some_and(|part| part.parse::<usize>().is_ok())
}

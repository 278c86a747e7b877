//! A borrowed, possibly strided tensor, and its copy in row-major order.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::value::Layout;

pub struct View<'a> {
    layout: Layout,
    /// From the first element to the end of the last.
    memory: &'a [u8],
}

/// How many bytes a tensor reaches over, or `None` if its strides are negative or overflow.
pub fn span(layout: &Layout) -> Option<usize> {
    if layout.shape.len() != layout.strides.len() || layout.bytes() > isize::MAX as usize {
        return None;
    }
    if layout.elements() == 0 {
        return Some(0);
    }
    let mut last = 0usize;
    for (&size, &stride) in layout.shape.iter().zip(&layout.strides).filter(|(size, _)| **size > 1) {
        last = last.checked_add((size - 1).checked_mul(usize::try_from(stride).ok()?)?)?;
    }
    last.checked_add(1)?.checked_mul(layout.dtype.size())
}

impl<'a> View<'a> {
    /// `None` if the layout reaches outside `memory`.
    pub fn new(layout: Layout, memory: &'a [u8]) -> Option<Self> {
        Some(Self { memory: memory.get(..span(&layout)?)?, layout })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn channels_last(&self) -> Self {
        Self { layout: self.layout.channels_last(), memory: self.memory }
    }

    pub fn into_layout(self) -> Layout {
        self.layout
    }

    pub fn is_contiguous(&self) -> bool {
        self.contiguous_tail().0 == 0
    }

    /// It has more elements than memory, by showing some more than once.
    pub fn is_broadcast(&self) -> bool {
        self.layout.bytes() > self.memory.len()
    }

    pub fn row_major(&self) -> Cow<'a, [u8]> {
        if self.is_contiguous() {
            return Cow::Borrowed(self.memory);
        }
        let mut bytes = Vec::with_capacity(self.layout.bytes());
        self.append_to(&mut bytes);
        Cow::Owned(bytes)
    }

    /// Visits the elements in row-major order, in runs of whole rows. Only about `most_bytes` are copied at a time.
    pub fn for_each_run(&self, most_bytes: usize, visit: &mut impl FnMut(&[u8])) {
        let Layout { shape, strides, dtype, .. } = &self.layout;
        let outer_axis = shape[..shape.len().saturating_sub(1)].iter().position(|&size| size > 1);
        let axis = match outer_axis {
            Some(axis) if !self.is_contiguous() && self.layout.bytes() > most_bytes => axis,
            _ => return visit(&self.row_major()),
        };
        let at_once = (most_bytes / (self.layout.bytes() / shape[axis])).max(1);
        for start in (0..shape[axis]).step_by(at_once) {
            let mut layout = self.layout.clone();
            layout.shape[axis] = at_once.min(shape[axis] - start);
            let memory = &self.memory[start * strides[axis] as usize * dtype.size()..];
            Self::new(layout, memory).expect("a part lies within the whole").for_each_run(most_bytes, visit);
        }
    }

    pub fn append_to(&self, out: &mut Vec<u8>) {
        let (outer, run) = self.contiguous_tail();
        if outer == 0 {
            return out.extend_from_slice(self.memory);
        }
        let Layout { shape, strides, dtype, .. } = &self.layout;
        let step = |axis: usize| if shape[axis] > 1 { strides[axis] as usize * dtype.size() } else { 0 };
        let (count, stride) = (shape[outer - 1], step(outer - 1));
        let mut counters: SmallVec<[usize; 8]> = SmallVec::from_elem(0, outer - 1);
        loop {
            let start: usize = counters.iter().enumerate().map(|(axis, index)| index * step(axis)).sum();
            let line = &self.memory[start..];
            // A constant length turns each copy into one move, which matters for transposed tensors.
            match run {
                2 => gather(line, count, stride, 2, out),
                4 => gather(line, count, stride, 4, out),
                _ => gather(line, count, stride, run, out),
            }
            let Some(axis) = (0..outer - 1).rfind(|&axis| counters[axis] + 1 < shape[axis]) else { return };
            counters[axis] += 1;
            counters[axis + 1..].fill(0);
        }
    }

    /// The number of axes before the part that is contiguous, and that part's size in bytes.
    fn contiguous_tail(&self) -> (usize, usize) {
        let Layout { shape, strides, dtype, .. } = &self.layout;
        if self.memory.is_empty() {
            return (0, 0);
        }
        let (mut outer, mut run) = (shape.len(), 1);
        while outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] as usize == run) {
            outer -= 1;
            run *= shape[outer];
        }
        (outer, run * dtype.size())
    }
}

#[inline(always)]
fn gather(line: &[u8], count: usize, stride: usize, run: usize, out: &mut Vec<u8>) {
    for index in 0..count {
        out.extend_from_slice(&line[index * stride..][..run]);
    }
}

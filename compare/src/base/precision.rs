//! How much one rounding changes a tensor, for each precision that a run may compute in.

use std::fmt;
use std::str::FromStr;

use probe_core::dtype::Dtype;
use probe_core::value::Layout;
use serde::{Deserialize, Serialize};

/// From the finest to the coarsest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Fp64,
    Fp32,
    Hf32,
    Tf32,
    Fp16,
    Bf16,
    Int8,
    Fp8,
    Int6,
    Int5,
    Int4,
    Int3,
    Int2,
}

use Precision::*;

const NAMES: [(Precision, &str); 13] = [
    (Fp64, "fp64"),
    (Fp32, "fp32"),
    (Hf32, "hf32"),
    (Tf32, "tf32"),
    (Fp16, "fp16"),
    (Bf16, "bf16"),
    (Int8, "int8"),
    (Fp8, "fp8"),
    (Int6, "int6"),
    (Int5, "int5"),
    (Int4, "int4"),
    (Int3, "int3"),
    (Int2, "int2"),
];

impl Precision {
    /// The relative error of one rounding. The wide types get more than their last bit, since the order of a long sum
    /// shows in them.
    pub fn rounding(self) -> f64 {
        let bits = match self {
            Fp64 => 44,
            Fp32 => 19,
            Hf32 | Tf32 | Fp16 => 12,
            Bf16 => 9,
            Int8 => 6,
            Fp8 | Int6 => 5,
            Int5 => 4,
            Int4 => 3,
            Int3 => 2,
            Int2 => 1,
        };
        0.5f64.powi(bits)
    }

    /// The relative error of storing values of this size, if they are too small for a rounding to be in proportion.
    pub fn underflow_error(self, size: f32) -> f32 {
        let smallest_normal = match self {
            Fp16 => half::f16::MIN_POSITIVE.to_f32(),
            Fp32 | Bf16 => f32::MIN_POSITIVE,
            _ => 0.0,
        };
        if 0.0 < size && size < smallest_normal { smallest_normal / size * self.rounding() as f32 } else { 0.0 }
    }

    pub fn of_float(dtype: &Dtype) -> Option<Self> {
        Some(match dtype {
            Dtype::F64 => Fp64,
            Dtype::F32 => Fp32,
            Dtype::F16 => Fp16,
            Dtype::Bf16 => Bf16,
            Dtype::F8E4m3 | Dtype::F8E5m2 => Fp8,
            _ => return None,
        })
    }

    /// The coarsest float that holds numbers of so many significant bits.
    pub fn holding(bits: u8) -> Self {
        match bits {
            ..=4 => Fp8,
            5..=8 => Bf16,
            9..=11 => Fp16,
            12..=24 => Fp32,
            _ => Fp64,
        }
    }

    /// A matrix of integers among the weights is quantised; any type but int8 packs several values in an element.
    pub fn of_weight(layout: &Layout) -> Option<Self> {
        match &layout.dtype {
            dtype if dtype.is_float() => Self::of_float(dtype),
            _ if layout.shape.iter().filter(|&&size| size > 1).count() < 2 => None,
            Dtype::I8 => Some(Int8),
            Dtype::U8 | Dtype::I32 | Dtype::U32 => Some(Int4),
            dtype => Self::of_ggml(dtype.name()),
        }
    }

    /// ggml names a quantised type by its bits: `q8_0`, `q4_K`, `iq2_xxs`, `mxfp4`.
    pub fn of_ggml(name: &str) -> Option<Self> {
        let bits = ["q", "iq", "tq", "mxfp", "nvfp"]
            .iter()
            .find_map(|kind| name.strip_prefix(kind)?.chars().next()?.to_digit(10))?;
        Some(match bits {
            8.. => Int8,
            6 | 7 => Int6,
            5 => Int5,
            4 => Int4,
            3 => Int3,
            _ => Int2,
        })
    }

    pub fn is_quantized(self) -> bool {
        self >= Int8
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let named = NAMES.iter().find(|(_, name)| *name == text).map(|(precision, _)| *precision);
        let choices = || format!("choose from {}", NAMES.map(|(_, name)| name).join(", "));
        named.or_else(|| Self::of_float(&Dtype::known(&text)?)).ok_or_else(choices)
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

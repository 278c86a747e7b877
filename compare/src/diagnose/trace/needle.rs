//! The value that is looked for, and the ways in which its bits can be read.

use std::str::FromStr;

use probe_core::dtype::Dtype;
use serde::Serialize;

use crate::base::Number;
use crate::diagnose::check::non_finite::Special;

/// Debug allocators and poisoning leave these.
const FILL_PATTERNS: [(u32, &str); 8] = [
    (0xFFFF_FFFF, "memory set to 0xFF, or -1"),
    (0xDEAD_BEEF, "a marker for freed or unwritten memory"),
    (0xBAAD_F00D, "a marker for unwritten memory"),
    (0xCDCD_CDCD, "a debug allocator's fresh memory"),
    (0xDDDD_DDDD, "a debug allocator's freed memory"),
    (0xA5A5_A5A5, "jemalloc's fill for fresh memory"),
    (0x5A5A_5A5A, "jemalloc's fill for freed memory"),
    (0x7F7F_7F7F, "memory set to 0x7F"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needle {
    Integer(i128),
    Float(f64),
    /// As given in hex: the bits, and how many bytes they take.
    Bits(u64, usize),
    Special(Special),
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Read {
    Integer(i128),
    Float(Number),
    /// In the order of memory.
    Several(Vec<Read>),
}

#[derive(Clone, Debug, Serialize)]
pub struct Reading {
    pub dtype: String,
    pub value: Read,
}

impl FromStr for Needle {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase().replace('\u{2212}', "-").replace('_', "");
        let hex =
            text.strip_prefix("0x").and_then(|digits| Some((u64::from_str_radix(digits, 16).ok()?, digits.len())));
        let in_range = |value: &i128| (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(value);
        match (hex, text.parse::<i128>().ok().filter(in_range), text.parse::<f64>()) {
            (Some((bits, digits)), ..) => Ok(Self::Bits(bits, digits.div_ceil(2).next_power_of_two().clamp(2, 8))),
            (_, Some(value), _) => Ok(Self::Integer(value)),
            (.., Ok(value)) if value.is_nan() => Ok(Self::Special(Special::Nan)),
            (.., Ok(value)) if value.is_infinite() => Ok(Self::Special(Special::Infinity)),
            (.., Ok(value)) => Ok(Self::Float(value)),
            _ => Err("expected a number such as -1082130432, -1.0 or 0xBF800000, or nan or inf".into()),
        }
    }
}

impl Needle {
    /// Its bytes, at the smallest width that is usual for it.
    pub fn bytes(self) -> Vec<u8> {
        match self {
            Self::Integer(value) if (i128::from(i32::MIN)..=i128::from(u32::MAX)).contains(&value) => {
                (value as u32).to_le_bytes().into()
            }
            Self::Integer(value) => (value as u64).to_le_bytes().into(),
            Self::Float(value) => (value as f32).to_le_bytes().into(),
            Self::Bits(bits, width) => bits.to_le_bytes()[..width].into(),
            Self::Special(Special::Infinity) => f32::INFINITY.to_le_bytes().into(),
            Self::Special(_) => f32::NAN.to_le_bytes().into(),
        }
    }

    pub fn readings(self) -> Vec<Reading> {
        let bytes = self.bytes();
        let dtypes = [Dtype::F64, Dtype::F32, Dtype::Bf16, Dtype::F16, Dtype::I64, Dtype::I32, Dtype::I16];
        let is_plausible = |dtype: &Dtype| match bytes.len() / dtype.size() {
            1 => true,
            2 => *dtype != Dtype::I16,
            4 => dtype.is_float(),
            _ => false,
        };
        let read = |dtype: Dtype| {
            let one = |at| {
                if dtype.is_float() {
                    Read::Float(Number(dtype.float_at(&bytes, at)))
                } else {
                    Read::Integer(dtype.integer_at(&bytes, at))
                }
            };
            let count = bytes.len() / dtype.size();
            Reading {
                dtype: dtype.to_string(),
                value: if count == 1 { one(0) } else { Read::Several((0..count).map(one).collect()) },
            }
        };
        dtypes.into_iter().filter(is_plausible).map(read).collect()
    }

    pub fn hex(self) -> String {
        self.bytes().iter().rev().fold("0x".into(), |text, byte| format!("{text}{byte:02X}"))
    }

    pub fn fill_pattern(self) -> Option<&'static str> {
        let bytes = self.bytes();
        let is_filled_with = |word: u32| bytes.iter().zip(word.to_le_bytes().iter().cycle()).all(|(a, b)| a == b);
        FILL_PATTERNS.iter().find(|(word, _)| is_filled_with(*word)).map(|(_, meaning)| *meaning)
    }
}

impl std::fmt::Display for Read {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => f.write_str(&crate::base::words::float(value.0)),
            Self::Several(values) => write!(f, "({})", crate::base::words::some_of(values, 4)),
        }
    }
}

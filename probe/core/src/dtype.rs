//! Element types, and how their bytes read as numbers.

use std::fmt;

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use crate::value::Name;

/// The order of the variants is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Dtype {
    F64,
    F32,
    F16,
    Bf16,
    F8E4m3,
    F8E5m2,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
    /// Kept as raw bytes, `size` to an element.
    Other {
        name: Name,
        size: u8,
    },
}

use Dtype::*;

static KNOWN: [Dtype; 15] = [F64, F32, F16, Bf16, F8E4m3, F8E5m2, I64, I32, I16, I8, U64, U32, U16, U8, Bool];

impl Dtype {
    /// Takes torch's name for a type, without the `torch.`.
    pub fn known(name: &str) -> Option<Self> {
        KNOWN.iter().find(|dtype| dtype.name() == name).cloned()
    }

    pub fn named(name: &str, size: u8) -> Self {
        Self::known(name).unwrap_or_else(|| Other { name: name.into(), size })
    }

    pub fn name(&self) -> &str {
        match self {
            F64 => "float64",
            F32 => "float32",
            F16 => "float16",
            Bf16 => "bfloat16",
            F8E4m3 => "float8_e4m3fn",
            F8E5m2 => "float8_e5m2",
            I64 => "int64",
            I32 => "int32",
            I16 => "int16",
            I8 => "int8",
            U64 => "uint64",
            U32 => "uint32",
            U16 => "uint16",
            U8 => "uint8",
            Bool => "bool",
            Other { name, .. } => name.as_str(),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            F64 | I64 | U64 => 8,
            F32 | I32 | U32 => 4,
            F16 | Bf16 | I16 | U16 => 2,
            F8E4m3 | F8E5m2 | I8 | U8 | Bool => 1,
            Other { size, .. } => usize::from(*size),
        }
    }

    pub fn is_float(&self) -> bool {
        matches!(self, F64 | F32 | F16 | Bf16 | F8E4m3 | F8E5m2)
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, I64 | I32 | I16 | I8 | U64 | U32 | U16 | U8)
    }

    pub fn is_numeric(&self) -> bool {
        !matches!(self, Other { .. })
    }

    /// The largest finite value of a float type.
    pub fn largest(&self) -> Option<f64> {
        Some(match self {
            F64 => f64::MAX,
            F32 => f64::from(f32::MAX),
            F16 => 65504.0,
            Bf16 => half::bf16::MAX.to_f64(),
            F8E4m3 => 448.0,
            F8E5m2 => 57344.0,
            _ => return None,
        })
    }

    /// Values at or below this are mask entries: frameworks write "minus infinity" as the type's lowest number.
    pub fn mask_limit(&self) -> f64 {
        match self {
            F64 | F32 | Bf16 => -3.38e38,
            F16 => -65000.0,
            _ => f64::NEG_INFINITY,
        }
    }

    /// Reads `out.len()` elements from the start of `bytes`. Raw types read as NaN.
    pub fn decode(&self, bytes: &[u8], out: &mut [f64]) {
        decode(self, &bytes[..out.len() * self.size()], out);
    }

    /// All the elements in `bytes`.
    pub fn decoded(&self, bytes: &[u8]) -> Vec<f64> {
        let mut values = vec![0.0; bytes.len() / self.size()];
        self.decode(bytes, &mut values);
        values
    }

    /// The type of a complex number's real and imaginary parts.
    pub fn complex_part(&self) -> Option<&'static Self> {
        match (self.name(), self.size()) {
            ("complex64", 8) => Some(&F32),
            ("complex128", 16) => Some(&F64),
            _ => None,
        }
    }

    /// Whether float32 holds each of its values exactly.
    pub fn fits_f32(&self) -> bool {
        self.is_float() && *self != F64
    }

    /// As [`decode`](Self::decode), for a type that fits.
    pub fn decode_f32(&self, bytes: &[u8], out: &mut [f32]) {
        decode_f32(self, &bytes[..out.len() * self.size()], out);
    }

    pub fn float_at(&self, bytes: &[u8], index: usize) -> f64 {
        let mut out = [0.0];
        self.decode(&bytes[index * self.size()..], &mut out);
        out[0]
    }

    /// The first eight bytes of an element, as an unsigned number.
    pub fn bits_at(&self, bytes: &[u8], index: usize) -> u64 {
        let (mut word, used) = ([0; 8], self.size().min(8));
        word[..used].copy_from_slice(&bytes[index * self.size()..][..used]);
        u64::from_le_bytes(word)
    }

    /// An element of an integer or bool tensor, exactly: f64 cannot tell large ids apart.
    pub fn integer_at(&self, bytes: &[u8], index: usize) -> i128 {
        let bits = self.bits_at(bytes, index);
        match self {
            I64 | I32 | I16 | I8 => {
                let spare = 64 - 8 * self.size();
                i128::from((bits << spare) as i64 >> spare)
            }
            Bool => i128::from(bits != 0),
            _ => i128::from(bits),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[inline(always)]
fn each<T, const N: usize>(bytes: &[u8], out: &mut [T], read: impl Fn([u8; N]) -> T) {
    for (value, element) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
        *value = read(*element);
    }
}

#[inline(always)]
fn from_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
fn decode_f32(dtype: &Dtype, bytes: &[u8], out: &mut [f32]) {
    match dtype {
        F32 => each(bytes, out, f32::from_le_bytes),
        F16 => decode_f16(bytes, out),
        Bf16 => each(bytes, out, from_bf16),
        F8E4m3 => each(bytes, out, |[b]| E4M3[usize::from(b)] as f32),
        F8E5m2 => each(bytes, out, |[b]| f16::from_bits(u16::from(b) << 8).to_f32()),
        _ => out.fill(f32::NAN),
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+fma"))]
fn decode(dtype: &Dtype, bytes: &[u8], out: &mut [f64]) {
    match dtype {
        F64 => each(bytes, out, f64::from_le_bytes),
        F32 => each(bytes, out, |b| f32::from_le_bytes(b).into()),
        F16 => decode_f16(bytes, out),
        Bf16 => each(bytes, out, |b| from_bf16(b).into()),
        F8E4m3 => each(bytes, out, |[b]| E4M3[usize::from(b)]),
        F8E5m2 => each(bytes, out, |[b]| f16::from_bits(u16::from(b) << 8).to_f64()),
        I64 => each(bytes, out, |b| i64::from_le_bytes(b) as f64),
        I32 => each(bytes, out, |b| i32::from_le_bytes(b).into()),
        I16 => each(bytes, out, |b| i16::from_le_bytes(b).into()),
        I8 => each(bytes, out, |b| i8::from_le_bytes(b).into()),
        U64 => each(bytes, out, |b| u64::from_le_bytes(b) as f64),
        U32 => each(bytes, out, |b| u32::from_le_bytes(b).into()),
        U16 => each(bytes, out, |b| u16::from_le_bytes(b).into()),
        U8 => each(bytes, out, |[b]| b.into()),
        Bool => each(bytes, out, |[b]| u8::from(b != 0).into()),
        Other { .. } => out.fill(f64::NAN),
    }
}

/// Goes through f32 in slices, which is the conversion that processors have an instruction for.
#[inline(always)]
fn decode_f16<T: From<f32>>(bytes: &[u8], out: &mut [T]) {
    const RUN: usize = 128;
    let (mut narrow, mut wide) = ([f16::ZERO; RUN], [0.0f32; RUN]);
    for (bytes, out) in bytes.chunks(2 * RUN).zip(out.chunks_mut(RUN)) {
        for (value, element) in narrow.iter_mut().zip(bytes.as_chunks::<2>().0) {
            *value = f16::from_le_bytes(*element);
        }
        narrow[..out.len()].convert_to_f32_slice(&mut wide[..out.len()]);
        for (value, wide) in out.iter_mut().zip(wide) {
            *value = wide.into();
        }
    }
}

/// e4m3 has a bias of 7, no infinities, and NaN where all seven low bits are set.
static E4M3: [f64; 256] = {
    let (mut table, mut bits) = ([0.0; 256], 0);
    while bits < 256 {
        let (exponent, mantissa) = ((bits >> 3) & 15, bits & 7);
        let in_smallest_steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        let size = if bits & 127 == 127 { f64::NAN } else { in_smallest_steps as f64 / 512.0 };
        table[bits] = if bits >= 128 { -size } else { size };
        bits += 1;
    }
    table
};

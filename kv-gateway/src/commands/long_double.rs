//! The 80-bit floats of INCRBYFLOAT on x86-64. With 64 bits, 0.1 and 0.2 would not make 0.3.

use num_bigint::BigUint;
use rustc_apfloat::{Float, Round, Status, ieee::X87DoubleExtended};

const MOST_TEXT_BYTES: usize = 5119;
/// How many digits follow the point.
const PLACES: usize = 17;
/// What the exponent's bits are for a significand that is a whole number.
const BIAS: i32 = 16_383 + 63;

#[derive(Clone, Copy, Debug)]
pub struct LongDouble(X87DoubleExtended);

impl LongDouble {
    /// As `strtold` reads it. None for NaN, and for a number that is out of range.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut text = str::from_utf8(text)
            .ok()
            .filter(|it| it.len() <= MOST_TEXT_BYTES)?
            .to_ascii_lowercase();
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
        if ["inf", "infinity"].contains(&unsigned) {
            return Some(Self(X87DoubleExtended::INFINITY));
        }
        let (is_hex, digits) =
            unsigned.strip_prefix("0x").map_or((false, unsigned), |it| (true, it));
        let (radix, mark) = if is_hex { (16, 'p') } else { (10, 'e') };
        let (significand, exponent) = digits.split_once(mark).unwrap_or((digits, "0"));
        let is_number = |it: &str, radix| !it.is_empty() && it.chars().all(|it| it.is_digit(radix));
        let exponent = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
        (is_number(&significand.replacen('.', "", 1), radix) && is_number(exponent, 10))
            .then_some(())?;
        if is_hex && !digits.contains(mark) {
            text += "p0";
        }
        let it = X87DoubleExtended::from_str_r(&text, Round::NearestTiesToEven).ok()?;
        let is_lost = it.value.is_zero() && it.status.contains(Status::INEXACT);
        (it.value.is_finite() && !is_lost).then_some(Self(it.value))
    }

    pub fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }

    /// As `%.17Lf` prints it, less the zeros at its end. None unless it is finite.
    pub fn decimal(self) -> Option<String> {
        let bits = self.0.is_finite().then(|| self.0.to_bits())?;
        let (exponent, scaled) = (
            (bits >> 64 & 0x7fff) as i32 - BIAS,
            u128::from(bits as u64) * 10u128.pow(PLACES as u32),
        );
        let digits = match exponent.unsigned_abs() {
            shift if exponent >= 0 => (BigUint::from(scaled) << shift).to_string(),
            // A tie goes to the even number.
            shift @ ..127 => {
                ((scaled + (1 << (shift - 1)) - 1 + (scaled >> shift & 1)) >> shift).to_string()
            }
            _ => "0".to_owned(),
        };
        let sign = if self.0.is_negative() && digits != "0" { "-" } else { "" };
        let digits = format!("{digits:0>width$}", width = PLACES + 1);
        let (whole, fraction) = digits.split_at(digits.len() - PLACES);
        Some(
            format!("{sign}{whole}.{}", fraction.trim_end_matches('0'))
                .trim_end_matches('.')
                .to_owned(),
        )
    }
}

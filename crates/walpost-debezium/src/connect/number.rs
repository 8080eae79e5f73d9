//! A `numeric` as Java's `BigDecimal` holds and prints it.

use base64::engine::general_purpose::STANDARD;
use num_bigint::BigInt;

use super::{java, put};

/// `unscaled` times ten to the power of minus `scale`.
pub struct Decimal {
    unscaled: BigInt,
    pub scale: i32,
}

impl Decimal {
    /// Without a `scale`, it has the digits of the text less the fraction's trailing zeros.
    pub fn parse(text: &str, scale: Option<i32>) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let fraction = fraction.trim_end_matches('0');
        let digits = fraction.len() as i32;
        let scale = scale.unwrap_or(digits);
        let number: BigInt = [whole, fraction].concat().parse().ok()?;
        let factor = BigInt::from(10).pow(scale.abs_diff(digits));
        Some(Self { unscaled: if scale < digits { number / factor } else { number * factor }, scale })
    }

    /// The unscaled number in two's complement, as a JSON string of base64.
    pub fn write_bytes(&self, out: &mut Vec<u8>) {
        out.push(b'"');
        java::base64(&STANDARD, &self.unscaled.to_signed_bytes_be(), out);
        out.push(b'"');
    }

    /// `toString`, which takes an exponent for a tiny number or a negative scale.
    pub fn write_text(&self, out: &mut Vec<u8>) {
        let text = self.unscaled.to_string();
        let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
        let exponent = digits.len() as i32 - 1 - self.scale;
        let (whole, fraction);
        match usize::try_from(self.scale) {
            Ok(0) => put!(out, "{text}"),
            Ok(scale) if exponent >= -6 => {
                (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
                put!(out, "{sign}{whole:0>1}.{fraction:0>scale$}");
            }
            _ => {
                (whole, fraction) = digits.split_at(1);
                let point = if fraction.is_empty() { "" } else { "." };
                put!(out, "{sign}{whole}{point}{fraction}E{exponent:+}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_print_as_java_prints_them() {
        for (text, scale, printed) in [
            ("1234.50", Some(2), "1234.50\"AeI6\""),
            ("1234.50", None, "1234.5\"MDk=\""),
            ("-0.05", Some(2), "-0.05\"+w==\""),
            ("0.0000000001", Some(10), "1E-10\"AQ==\""),
            ("0.0000000000", Some(10), "0E-10\"AA==\""),
            ("12800", Some(-2), "1.28E+4\"AIA=\""),
        ] {
            let (decimal, mut out) = (Decimal::parse(text, scale).unwrap(), Vec::new());
            decimal.write_text(&mut out);
            decimal.write_bytes(&mut out);
            assert_eq!(String::from_utf8(out).unwrap(), printed);
        }
        assert!(Decimal::parse("NaN", None).is_none());
    }
}

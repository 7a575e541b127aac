//! Sizes as people read and write them.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Bytes(pub u64);

impl Bytes {
    /// The next size that prints exactly, so that a printed budget is enough when typed back in.
    pub fn rounded_up(self) -> Self {
        let (unit_bytes, _, decimals) = self.unit();
        let step_bytes = unit_bytes as f64 / 10f64.powi(decimals as i32);
        Self(((self.0 as f64 / step_bytes).ceil() * step_bytes) as u64)
    }

    fn unit(self) -> (u64, &'static str, usize) {
        match self.0.max(1).ilog2() {
            30.. => (1 << 30, "GiB", 2),
            20.. => (1 << 20, "MiB", 1),
            10.. => (1 << 10, "KiB", 1),
            _ => (1, "B", 0),
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit_bytes, unit, decimals) = self.unit();
        f.pad(&format!("{:.decimals$} {unit}", self.0 as f64 / unit_bytes as f64))
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().trim_end_matches(char::is_alphabetic);
        let unit_bytes: u64 = match text.trim()[number.len()..].to_lowercase().as_str() {
            "b" => 1,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "tb" => 1_000_000_000_000,
            "k" | "kib" => 1 << 10,
            "m" | "mib" => 1 << 20,
            "g" | "gib" => 1 << 30,
            "t" | "tib" => 1 << 40,
            _ => return Err(format!("`{text}` has no known unit; write a size such as 6GiB or 800MiB")),
        };
        match number.trim_end().parse::<f64>() {
            Ok(count) if count > 0.0 && count.is_finite() => Ok(Self((count * unit_bytes as f64) as u64)),
            _ => Err(format!("`{text}` is not a positive size; write one such as 6GiB or 3.5GiB")),
        }
    }
}

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for text in ["6GiB", "6 GiB", "6gib", "6G", " 6144MiB ", "6.0GiB"] {
            assert_eq!(text.parse(), Ok(Bytes(6 << 30)), "{text}");
        }
        assert_eq!("6GB".parse(), Ok(Bytes(6_000_000_000)));
        for text in ["6", "", "GiB", "-1GiB", "0GiB", "3,5GiB", "6 apples", "infGiB", "6é"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_rounded_size_is_enough_when_typed_back() {
        for bytes in (1..4000u64).map(|i| i * i * 7919) {
            let typed: Bytes = Bytes(bytes).rounded_up().to_string().parse().unwrap();
            assert!(typed.0 >= bytes, "{bytes} became {typed}");
        }
    }
}

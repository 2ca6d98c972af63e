//! The values that flags and settings share.

use jiff::SignedDuration;
use kiln::Speculation;
use kiln_server::Retention;

pub fn count<const LEAST: usize, const MOST: usize>(text: &str) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| (LEAST..=MOST).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {LEAST} to {MOST}"))
}

pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.trim().to_ascii_lowercase().as_str() {
        "b" => Some(1e0),
        "k" | "kb" => Some(1e3),
        "m" | "mb" => Some(1e6),
        "g" | "gb" => Some(1e9),
        "t" | "tb" => Some(1e12),
        "kib" => Some(1024f64),
        "mib" => Some(1024f64.powi(2)),
        "gib" => Some(1024f64.powi(3)),
        "tib" => Some(1024f64.powi(4)),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit);
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "expected a size with a unit, such as 800MB or 12GB".into())
}

pub fn keep_alive(text: &str) -> Result<Retention, String> {
    let time = match text {
        "forever" | "-1" => return Ok(Retention::UntilNeeded),
        "0" => Some(SignedDuration::ZERO),
        _ => text.parse().ok(),
    };
    let time = time.and_then(|time| time.try_into().ok());
    time.map(Retention::For)
        .ok_or_else(|| "expected a time such as 90s, 30m or 2h, or forever".into())
}

pub fn speculation(text: &str) -> Result<Speculation, String> {
    Ok(match text {
        "auto" => Speculation::Auto,
        "mtp" => Speculation::Mtp,
        "off" => Speculation::Off,
        "ngram" => Speculation::Ngram,
        model => Speculation::Model(model.into()),
    })
}

/// Whether `text` is the name, or the part of it behind its owner, in any case.
pub fn is_short_for(text: &str, name: &str) -> bool {
    [name, short(name)].iter().any(|name| name.eq_ignore_ascii_case(text))
}

pub fn short(name: &str) -> &str {
    name.trim_end_matches('/').rsplit('/').next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn times_need_a_unit() {
        for (text, seconds) in [("0", 0), ("90s", 90), ("30m", 1800), ("1h 30m", 5400)] {
            assert_eq!(keep_alive(text), Ok(Retention::For(Duration::from_secs(seconds))));
        }
        assert_eq!(keep_alive("forever"), Ok(Retention::UntilNeeded));
        assert!(["30", "-5m", "soon", ""].iter().all(|text| keep_alive(text).is_err()));
    }

    #[test]
    fn sizes_need_a_unit() {
        for (text, bytes) in [("800MB", 800_000_000), ("1.5 gb", 1_500_000_000), ("2GiB", 1 << 31)]
        {
            assert_eq!(size(text), Ok(bytes));
        }
        for text in ["12", "GB", "-1GB", "0MB", "1,5GB", "infGB", "12 cows"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}

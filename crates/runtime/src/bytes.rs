//! Sizes for people.

/// In decimal units.
pub fn format_bytes(bytes: u64) -> String {
    match bytes as f64 {
        bytes if bytes >= 999.5e6 => format!("{:.1} GB", bytes / 1e9),
        bytes if bytes >= 999.5e3 => format!("{:.0} MB", bytes / 1e6),
        bytes => format!("{:.0} kB", bytes / 1e3),
    }
}

/// The next size of a megabyte or more that [`format_bytes`] shows exactly.
pub fn rounded_up(bytes: u64) -> u64 {
    let unit = if bytes > 999_000_000 { 100_000_000 } else { 1_000_000 };
    bytes.div_ceil(unit).saturating_mul(unit)
}

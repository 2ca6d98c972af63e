//! Measures and mends text that goes round in a loop.

/// A pattern of up to so many characters is a loop once it has come so many times in a row.
const LONGEST_PATTERN: usize = 20;
const REPEATS: usize = 20;

/// How much zlib shrinks the text. Speech stays below 2.4.
pub(super) fn compression_ratio(text: &str) -> f32 {
    const USUAL_LEVEL: u8 = 6;
    let compressed = miniz_oxide::deflate::compress_to_vec_zlib(text.as_bytes(), USUAL_LEVEL);
    text.len() as f32 / compressed.len() as f32
}

/// Leaves one round of each loop.
pub(super) fn collapse_loops(text: &str) -> String {
    let characters: Vec<char> = text.chars().collect();
    let (mut rest, mut kept) = (&characters[..], String::new());
    while !rest.is_empty() {
        let rounds = |length| rest.chunks(length).take_while(|run| *run == &rest[..length]).count();
        let lengths = 1..=LONGEST_PATTERN.min(rest.len());
        let found = lengths.map(|length| (length, rounds(length))).find(|(_, n)| *n >= REPEATS);
        let (length, rounds) = found.unwrap_or((1, 1));
        kept.extend(&rest[..length]);
        rest = &rest[length * rounds..];
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_collapsed_and_emphasis_is_not() {
        assert_eq!(collapse_loops(&format!("so {}end", "né là ".repeat(20))), "so né là end");
        let emphasis = "no, ".repeat(19);
        assert_eq!(collapse_loops(&emphasis), emphasis);
    }
}

//! Groups tokens into words.

use std::ops::Range;

/// These join the word after them, and the word before.
const OPENING: &str = "\"'“¡¿([{-";
const CLOSING: &str = "\"'.。,，!！?？:：”)]}、";

/// The text of each word and its run of `pieces`, which are the tokens' bytes. In a script without
/// spaces, each run of whole characters counts as a word. As in transformers, a hyphen starts one.
pub(super) fn group(pieces: &[&[u8]], has_spaces: bool) -> Vec<(String, Range<usize>)> {
    let mut words: Vec<(String, Range<usize>)> = Vec::new();
    let mut start = 0;
    for end in 1..=pieces.len() {
        let bytes = pieces[start..end].concat();
        let unfinished = str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_none());
        if unfinished && end < pieces.len() {
            continue;
        }
        let text = String::from_utf8_lossy(&bytes);
        let is_among = |marks: &str, text: &str| text.chars().all(|mark| marks.contains(mark));
        let goes_on = has_spaces && !text.starts_with([' ', '-']) || is_among(CLOSING, &text);
        match words.last_mut() {
            Some((word, run))
                if goes_on || word.strip_prefix(' ').is_some_and(|w| is_among(OPENING, w)) =>
            {
                word.push_str(&text);
                run.end = end;
            }
            _ => words.push((text.into(), start..end)),
        }
        start = end;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::group;

    #[test]
    fn punctuation_and_parts_of_words_join_their_word() {
        let pieces = [" He", " said", ",", " \"", "ill", "-", "disp", "osed", ".\"", " ¿", " Sí"];
        let expected = [
            (" He", 0..1),
            (" said,", 1..3),
            (" \"ill", 3..5),
            ("-disposed.\"", 5..9),
            (" ¿ Sí", 9..11),
        ];
        assert_eq!(group(&pieces.map(str::as_bytes), true), expected.map(|(w, r)| (w.into(), r)));
    }

    #[test]
    fn a_character_is_never_split() {
        let bytes = "你好。".as_bytes();
        let pieces = [&bytes[..2], &bytes[2..3], &bytes[3..6], &bytes[6..]];
        assert_eq!(group(&pieces, false), [("你".into(), 0..2), ("好。".into(), 2..4)]);
    }
}

//! How a vocabulary's entries spell bytes.

use serde_json::Value;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spelling {
    /// Each character stands for one byte, as in GPT-2.
    byte_level: bool,
    /// `<0x41>` stands for one byte.
    byte_fallback: bool,
    /// `▁` stands for a space.
    marked_spaces: bool,
    /// Entries are words, with a space between them.
    whole_words: bool,
    /// So are they, but for those that start with `##` and go on with a word.
    word_pieces: bool,
    /// Encoding puts a space before the text, and decoding takes it away.
    pub drops_first_space: bool,
}

impl Spelling {
    /// Reads the `decoder` of a `tokenizer.json`.
    pub fn of(decoder: &Value) -> Result<Self, String> {
        if decoder.is_null() {
            return Ok(Self { whole_words: true, drops_first_space: true, ..Self::default() });
        }
        let mut spelling = Self::default();
        let steps = decoder["decoders"].as_array();
        for step in steps.map_or(std::slice::from_ref(decoder), Vec::as_slice) {
            match step["type"].as_str().unwrap_or_default() {
                "ByteLevel" => spelling.byte_level = true,
                "ByteFallback" => spelling.byte_fallback = true,
                "Fuse" => {}
                "WordPiece" if step["prefix"] == "##" => {
                    (spelling.word_pieces, spelling.whole_words) = (true, true);
                    spelling.drops_first_space = true;
                }
                "Replace" if step["pattern"]["String"] == "▁" && step["content"] == " " => {
                    spelling.marked_spaces = true;
                }
                "Strip" if step["content"] == " " && step["stop"] == 0 => {
                    spelling.drops_first_space = step["start"] != 0;
                }
                "Metaspace" if step["replacement"] == "▁" => {
                    spelling.marked_spaces = true;
                    spelling.drops_first_space = step["prepend_scheme"] != "never";
                }
                _ => return Err(format!("its decoder {step} is not supported")),
            }
        }
        Ok(spelling)
    }

    /// The bytes of an entry of the model's own vocabulary.
    pub fn bytes(self, entry: &str) -> Vec<u8> {
        if self.byte_level
            && let Some(bytes) = entry.chars().map(byte_of).collect()
        {
            return bytes;
        }
        if self.byte_fallback
            && let Some(digits) = entry.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'))
            && let Ok(byte) = u8::from_str_radix(digits, 16)
        {
            return vec![byte];
        }
        self.text(entry).into_bytes()
    }

    /// The text of an entry that spells no raw bytes.
    pub fn text(self, entry: &str) -> String {
        match self {
            Self { marked_spaces: true, .. } => entry.replace('▁', " "),
            Self { word_pieces: true, .. } if entry.starts_with("##") => entry[2..].into(),
            Self { whole_words: true, .. } => format!(" {entry}"),
            _ => entry.to_owned(),
        }
    }
}

/// Printable bytes stand for themselves; the others are numbered in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    u8::try_from(byte).ok()
}

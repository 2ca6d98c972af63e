//! What the names of GGUF files say: which are models, of what quantization, in how many parts.

const ENDING: &str = ".gguf";
/// Towers, drafters and importance matrices.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];
/// Without a tag, as in llama.cpp.
const PREFERRED: [&str; 2] = ["Q4_K_M", "Q8_0"];

pub(crate) fn is_gguf(file: &str) -> bool {
    file.to_ascii_lowercase().ends_with(ENDING)
}

fn base_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file)
}

/// The name before `-00002-of-00003.gguf`, and those two numbers.
fn split_of(file: &str) -> Option<(&str, u16, u16)> {
    let (start, count) = file.strip_suffix(ENDING)?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-').filter(|(_, number)| number.len() == 5)?;
    Some((stem, number.parse().ok()?, count.parse().ok().filter(|&count| count > 0)?))
}

/// All files of the model that `file` is a part of.
pub(crate) fn parts(file: &str) -> Vec<String> {
    match split_of(file) {
        Some((stem, _, count)) => {
            (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}{ENDING}")).collect()
        }
        None => vec![file.into()],
    }
}

/// The first file of each model among `files`.
pub(crate) fn models<'a>(files: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    let is_model = |file: &&str| {
        let name = base_name(file).to_ascii_lowercase();
        let is_companion = COMPANIONS[..2].iter().any(|word| name.contains(word))
            || COMPANIONS.iter().any(|word| name.starts_with(word));
        is_gguf(file)
            && !is_companion
            && !name.starts_with('.')
            && split_of(file).is_none_or(|split| split.1 == 1)
    };
    files.into_iter().map(String::as_str).filter(is_model).collect()
}

/// A file's name without its folder, its part and its ending.
pub(crate) fn stem(file: &str) -> &str {
    base_name(
        split_of(file)
            .map_or(file.get(..file.len().saturating_sub(ENDING.len())).unwrap_or(file), |split| {
                split.0
            }),
    )
}

/// The model's name, and its quantization if the file names one, such as `UD-Q4_K_XL`.
pub(crate) fn name_and_tag(file: &str) -> (&str, Option<&str>) {
    let stem = stem(file);
    let is_type = |word: &&str| {
        let word = word.to_ascii_uppercase();
        let starts = ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"]
            .map(|start| word.strip_prefix(start));
        starts
            .into_iter()
            .flatten()
            .any(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
    };
    let start = stem.rsplit(['-', '.']).find(is_type).and_then(|word| stem.rfind(word));
    let Some(start) = start else { return (stem, None) };
    let start = stem[..start].strip_suffix("UD-").map_or(start, str::len);
    (stem[..start].trim_end_matches(['-', '.']), Some(&stem[start..]))
}

/// The shortest tag with which [`choose`] takes that one of the `models`.
pub(crate) fn tag_for<'a>(file: &'a str, models: &[&str]) -> &'a str {
    let tag = name_and_tag(file).1.filter(|tag| choose(models, Some(tag)) == Some(file));
    tag.unwrap_or(stem(file))
}

/// The model that a tag names as a whole word, in any case. One with just that tag comes first.
pub(crate) fn choose<'a>(models: &[&'a str], tag: Option<&str>) -> Option<&'a str> {
    let Some(tag) = tag else {
        return PREFERRED
            .iter()
            .find_map(|tag| choose(models, Some(tag)))
            .or(models.first().copied());
    };
    let is_exact = |file: &&str| {
        [Some(stem(file)), name_and_tag(file).1]
            .into_iter()
            .flatten()
            .any(|own| own.eq_ignore_ascii_case(tag))
    };
    let has_word = |file: &&str| {
        let (file, in_word) =
            (file.to_ascii_lowercase(), |next: char| next.is_alphanumeric() || next == '_');
        file.match_indices(&tag.to_ascii_lowercase()).any(|(start, found)| {
            !file[..start].ends_with(in_word) && !file[start + found.len()..].starts_with(in_word)
        })
    };
    models.iter().copied().find(is_exact).or(models.iter().copied().find(has_word))
}

/// The towers among `files`, those of 16 bits first.
pub(crate) fn towers<'a>(files: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    let is_tower =
        |file: &&str| is_gguf(file) && base_name(file).to_ascii_lowercase().contains("mmproj");
    let mut towers: Vec<_> = files.into_iter().map(String::as_str).filter(is_tower).collect();
    towers.sort_by_key(|file| !file.to_ascii_lowercase().contains("f16"));
    towers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_a_whole_word_in_any_case() {
        let files = [
            "BF16/m-BF16-00001-of-00002.gguf",
            "BF16/m-BF16-00002-of-00002.gguf",
            "README.md",
            "m-UD-Q4_K_M.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m.Q4_K_M.gguf",
            "m.q8_0.gguf",
            "mmproj-F32.gguf",
            "mmproj-F16.gguf",
            "mtp-m-Q4_0.gguf",
        ]
        .map(String::from);
        let models = models(&files);
        let tags: Vec<_> = models.iter().map(|file| tag_for(file, &models)).collect();
        assert_eq!(tags, ["BF16", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_K_M", "q8_0"]);
        for (tag, expected) in [
            (None, Some(5)),
            (Some("q4_k_xl"), Some(4)),
            (Some("Q8_0"), Some(6)),
            (Some("bf16"), Some(0)),
            (Some("Q4_K"), None),
            (Some("F16"), None),
            (Some("Q4_0"), None),
        ] {
            assert_eq!(choose(&models, tag), expected.map(|index| &*files[index]), "{tag:?}");
        }
        assert_eq!(parts(&files[1]), files[..2]);
        assert_eq!(towers(&files)[0], "mmproj-F16.gguf");
    }
}

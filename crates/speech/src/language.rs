//! The languages of the speech models.

use crate::{Error, Result, Setting};

const NAMES: &str = "\
    af=afrikaans, am=amharic, ar=arabic, as=assamese, az=azerbaijani, ba=bashkir, be=belarusian, \
    bg=bulgarian, bn=bengali, bo=tibetan, br=breton, bs=bosnian, ca=catalan, cs=czech, cy=welsh, \
    da=danish, de=german, el=greek, en=english, es=spanish, et=estonian, eu=basque, fa=persian, \
    fi=finnish, fil=filipino, fo=faroese, fr=french, gl=galician, gu=gujarati, ha=hausa, \
    haw=hawaiian, he=hebrew, hi=hindi, hr=croatian, ht=haitian creole, hu=hungarian, \
    hy=armenian, id=indonesian, is=icelandic, it=italian, ja=japanese, jw=javanese, ka=georgian, \
    kk=kazakh, km=khmer, kn=kannada, ko=korean, la=latin, lb=luxembourgish, ln=lingala, lo=lao, \
    lt=lithuanian, lv=latvian, mg=malagasy, mi=maori, mk=macedonian, ml=malayalam, mn=mongolian, \
    mr=marathi, ms=malay, mt=maltese, my=myanmar, ne=nepali, nl=dutch, nn=nynorsk, no=norwegian, \
    oc=occitan, pa=punjabi, pl=polish, ps=pashto, pt=portuguese, ro=romanian, ru=russian, \
    sa=sanskrit, sd=sindhi, si=sinhala, sk=slovak, sl=slovenian, sn=shona, so=somali, \
    sq=albanian, sr=serbian, su=sundanese, sv=swedish, sw=swahili, ta=tamil, te=telugu, \
    tg=tajik, th=thai, tk=turkmen, tl=tagalog, tr=turkish, tt=tatar, uk=ukrainian, ur=urdu, \
    uz=uzbek, vi=vietnamese, yi=yiddish, yo=yoruba, yue=cantonese, zh=chinese";

/// Written without spaces between words.
const UNSPACED: [&str; 6] = ["ja", "lo", "my", "th", "yue", "zh"];

/// A spoken language.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Language {
    /// As the models write it, which is mostly ISO 639-1: `en`.
    pub code: &'static str,
    /// In English and in lower case: `english`.
    pub name: &'static str,
}

impl Language {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let pairs = NAMES.split(", ").filter_map(|pair| pair.split_once('='));
        pairs.map(|(code, name)| Self { code, name })
    }

    /// By its code or name, in any case. A region, as in `pt-BR`, makes no difference.
    pub(super) fn find(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let text = match text.split(['-', '_']).next()? {
            "jv" => "jw",
            "nb" => "no",
            "mandarin" => "zh",
            other => other,
        };
        Self::all().find(|language| language.code == text || language.name == text)
    }

    /// The one that a request names, which must be among those that the model knows.
    pub(super) fn among(text: &str, known: impl Iterator<Item = Self> + Clone) -> Result<Self> {
        Self::find(text).filter(|found| known.clone().any(|other| other == *found)).ok_or_else(
            || {
                let codes: Vec<_> = known.map(|language| language.code).collect();
                let (text, codes) = (&text[..text.floor_char_boundary(40)], codes.join(", "));
                Error::invalid(
                    Setting::Language,
                    format!("this model does not know '{text}'; use {codes}"),
                )
            },
        )
    }

    pub(super) fn has_spaces(self) -> bool {
        !UNSPACED.contains(&self.code)
    }
}

#[cfg(test)]
mod tests {
    use super::Language;

    #[test]
    fn codes_names_and_locales_are_understood() {
        for (text, code) in [("DE", "de"), ("Haitian Creole", "ht"), ("pt-BR", "pt"), ("jv", "jw")]
        {
            assert_eq!(Language::find(text).map(|language| language.code), Some(code));
        }
        assert_eq!(Language::find("klingon"), None);
    }
}

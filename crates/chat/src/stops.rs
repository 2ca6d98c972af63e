//! Finds stop strings in text that arrives in pieces.

/// Passes text on until a stop string, holding back only what may still become one.
#[derive(Clone, Debug)]
pub(crate) struct StopMatcher {
    stops: Vec<String>,
    held: String,
}

impl StopMatcher {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new() }
    }

    /// The text that is now safe to show, and the stop string that ends it, if one does.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held.push_str(text);
        // The stop that is complete first wins, so the result does not depend on token borders.
        let found = self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        if let Some((start, stop)) = found.min_by_key(|(start, stop)| (start + stop.len(), *start))
        {
            self.held.truncate(start);
            return (std::mem::take(&mut self.held), Some(stop.clone()));
        }
        let safe = partial_match_start(&self.held, &self.stops);
        (self.held.drain(..safe).collect(), None)
    }

    /// The near miss that was held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Where the longest end of `text` that begins one of `needles` starts; its length if none does.
pub(crate) fn partial_match_start(text: &str, needles: &[impl AsRef<str>]) -> usize {
    let longest = needles.iter().map(|needle| needle.as_ref().len()).max().unwrap_or(0);
    (text.len().saturating_sub(longest)..text.len())
        .filter(|&start| text.is_char_boundary(start))
        .find(|&start| needles.iter().any(|needle| needle.as_ref().starts_with(&text[start..])))
        .unwrap_or(text.len())
}

//! Follows Markdown's code spans and fences, in which a call is only being quoted.

#[derive(Debug, Default)]
pub(super) struct Quoting {
    /// The backticks that opened the fence, or the span, that is open; 0 if none is.
    fence: usize,
    span: usize,
    /// The backticks that the text ends with.
    run: usize,
    /// Whether the line has more than white space before those.
    line_has_text: bool,
    /// It starts with `>`.
    is_block_quote: bool,
}

impl Quoting {
    pub fn push(&mut self, text: &str) {
        for character in text.chars() {
            if character == '`' {
                self.run += 1;
                continue;
            }
            self.end_run();
            if character == '\n' {
                (self.span, self.line_has_text, self.is_block_quote) = (0, false, false);
            } else if !character.is_whitespace() {
                self.is_block_quote |= character == '>' && !self.line_has_text;
                self.line_has_text = true;
            }
        }
    }

    /// Whether what comes next, which is no backtick, is quoted.
    pub fn is_open(&mut self) -> bool {
        self.end_run();
        self.fence > 0 || self.is_inline()
    }

    /// Whether the quotation is one that a line's end would close.
    pub fn is_inline(&self) -> bool {
        self.span > 0 || self.is_block_quote
    }

    pub fn is_at_line_start(&self) -> bool {
        !self.line_has_text && self.run == 0
    }

    fn end_run(&mut self) {
        let run = std::mem::take(&mut self.run);
        if run == 0 {
            return;
        }
        if self.fence > 0 {
            self.fence = if run >= self.fence { 0 } else { self.fence };
        } else if self.span > 0 {
            self.span = if run == self.span { 0 } else { self.span };
        } else if run >= 3 {
            self.fence = run;
        } else {
            self.span = run;
        }
        self.line_has_text = true;
    }
}

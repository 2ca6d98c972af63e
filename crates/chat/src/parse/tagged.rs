//! Reads arguments whose values stand between tags with nothing escaped, as Qwen's, GLM's and MiniMax's do.
//!
//! A tag inside a value may be its text or the sign of a tag that the model dropped. What follows
//! the tag decides. Where that cannot, the call is malformed: no value takes in a call's markup.

use super::arguments::{Arguments, BareValue};
use super::calls::{Calls, is_name_character};
use super::reader::{Fault, Parsed, Reader, Repair};
use crate::types::Types;

#[derive(Debug)]
pub(crate) struct ArgumentTags {
    pub key: &'static str,
    pub key_end: &'static str,
    /// Empty if the value follows the key's end.
    pub value: &'static str,
    pub value_end: &'static str,
    /// What the template puts on each side of a value, and between tags.
    pub padding: &'static str,
    pub gap: &'static str,
    /// The tags that open and close a call, each from the inside out.
    pub openers: &'static [&'static str],
    pub closers: &'static [&'static str],
}

/// What a value has shown so far.
#[derive(Default)]
struct Markup {
    /// How many whole calls that it quotes are open.
    depth: usize,
    /// It opens such elements itself, so their tags are its text.
    is_quoting: bool,
    has_tag: bool,
    has_value_end: bool,
    /// The value's length after the last tag that stood where a real one would.
    last_tag_end: Option<usize>,
}

impl ArgumentTags {
    /// Reads the arguments of a call of `name`, and its closing tags.
    pub async fn read(&self, calls: &mut Calls<'_>, name: &str) -> Parsed {
        let reader = calls.reader;
        let mut arguments = calls.start(name)?;
        if calls.at_object().await {
            arguments.object().await?;
        }
        while reader.eat_spaced(self.key).await {
            let key = self.read_key(reader).await.ok_or_else(|| reader.fault())?;
            if !self.value.is_empty() {
                reader.expect(self.value).await?;
            }
            reader.eat(self.padding).await;
            self.read_value(calls, &mut arguments, &key).await?;
        }
        if arguments.is_empty() && reader.sees_any(self.openers).await {
            return Err(Fault::Malformed);
        }
        let is_closed = self.read_closers(calls).await?;
        calls.finish(arguments)?;
        calls.is_closed = is_closed;
        Ok(())
    }

    /// A key and the tag that ends it.
    async fn read_key(&self, reader: &Reader) -> Option<String> {
        let key = reader
            .take_while(|next| !"<>\n".contains(next) && !self.key_end.starts_with(next))
            .await;
        (reader.eat(self.key_end).await && !key.is_empty()).then_some(key)
    }

    /// Returns whether the outermost closing tag was there.
    async fn read_closers(&self, calls: &mut Calls<'_>) -> Parsed<bool> {
        let reader = calls.reader;
        let mut found = Vec::new();
        // Models also close elements that they never opened, such as `</function_invocation>`.
        while reader.sees_any(&["</"]).await {
            let start = reader.position();
            reader.expect("</").await?;
            let name = reader.take_while(|next| is_name_character(next) || next == ':').await;
            let tag = format!("</{name}>");
            if !reader.eat(">").await || (found.is_empty() && !self.closers.contains(&&*tag)) {
                reader.rewind(start);
                break;
            }
            found.push(tag);
            calls.release();
        }
        let has = |closer: &str| found.iter().any(|tag| tag == closer);
        if !has(self.closers[0]) {
            if found.is_empty() && !self.call_is_over(reader).await {
                reader.skip_space().await;
                let is_at_end = reader.text_before(&["\n", ">"]).await.len() < self.key.len()
                    && reader.peek().await.is_none();
                return Err(if is_at_end { Fault::CutShort } else { Fault::Malformed });
            }
            calls.note_slip();
        }
        // If arguments go on, that closing tag took the place of another tag.
        let end = reader.position();
        let is_clean = self.closers.iter().all(|closer| has(closer));
        let line_end = is_clean.then_some("\n");
        let mut inner = vec![self.key, self.value_end];
        inner.extend((!self.value.is_empty()).then_some(self.key_end));
        let stops: Vec<&str> = inner.iter().chain(self.openers).copied().chain(line_end).collect();
        reader.text_before(&stops).await;
        if reader.eat_any(&inner).await.is_some() {
            return Err(Fault::Malformed);
        }
        reader.rewind(end);
        Ok(self.closers.last().is_some_and(|closer| has(closer)))
    }

    async fn call_is_over(&self, reader: &Reader) -> bool {
        let start = reader.position();
        let mut is_opened = false;
        for opener in self.openers.iter().rev() {
            is_opened |= reader.eat_spaced(opener).await;
        }
        let is_call = is_opened
            && (reader.sees_any(&["{"]).await
                || self.at_name_then(reader, &[self.key, self.closers[0]]).await);
        reader.rewind(start);
        is_call || reader.sees_end().await
    }

    async fn read_value(
        &self,
        calls: &mut Calls<'_>,
        arguments: &mut Arguments<'_>,
        key: &str,
    ) -> Parsed {
        let reader = calls.reader;
        // `<parameter>` and `<parameter name=…>`, which end as a real one does.
        let elements = [">", " "].map(|end| self.key.replace('=', end));
        let mut tags = vec![self.value_end, self.key, &elements[0], &elements[1]];
        tags.extend(self.openers.iter().chain(self.closers));
        if !self.value.is_empty() {
            tags.extend([self.key_end, self.value]);
        }
        let (mut value, mut markup) = (arguments.open_bare(key), Markup::default());
        loop {
            while let Some(run) = reader.run_before(&tags).await {
                value.push(&run);
            }
            let start = reader.position();
            let tag = reader.eat_any(&tags).await.ok_or(Fault::CutShort)?;
            let after = reader.position();
            let is_in_place = value.text.is_empty() || value.text.ends_with(self.padding);
            if markup.depth > 0 {
                markup.depth += usize::from(tag == self.openers[0]);
                markup.depth -= usize::from(tag == self.closers[0]);
            } else if tag == self.value_end {
                // A real one starts its line, or where values have no padding ends it.
                let is_set_off = match self.padding {
                    "" => self.value.is_empty() && reader.looking_at(self.gap).await,
                    _ => is_in_place,
                };
                reader.eat_repeated(tag).await;
                let is_plain = is_set_off && !markup.is_quoting;
                if is_plain || self.call_goes_on(reader).await {
                    if !is_in_place {
                        self.repair(reader, &value, after, "");
                    }
                    return self.close(value, &markup, "").await;
                }
                markup.has_value_end = true;
            } else if tag != self.key && elements.iter().any(|element| element == tag)
                || self.openers[1..].contains(&tag) && reader.sees_any(&self.openers[..1]).await
                || tag == self.openers[0] && self.at_name_then(reader, &[self.key]).await
            {
                (markup.is_quoting, markup.depth) = (true, usize::from(tag == self.openers[0]));
                calls.release();
            } else if markup.has_value_end && [self.key_end, self.value].contains(&tag) {
                return Err(Fault::Malformed);
            } else if is_in_place && self.is_slip(reader, tag, arguments, &markup).await? {
                if markup.has_tag {
                    return Err(Fault::Malformed);
                }
                calls.note_slip();
                self.repair(reader, &value, start, self.gap);
                reader.rewind(start);
                return self.close(value, &markup, self.gap).await;
            }
            reader.rewind(after);
            let is_first = value.text.trim_start().is_empty();
            value.push(tag);
            markup.has_tag = true;
            if is_in_place && !markup.is_quoting {
                // A value that starts with a tag and goes on has a tag too many.
                if is_first && !reader.sees_any(&[self.value_end]).await {
                    return Err(Fault::Malformed);
                }
                markup.last_tag_end = (!is_first).then_some(value.text.len());
            }
        }
    }

    async fn close(&self, value: BareValue<'_>, markup: &Markup, gap: &str) -> Parsed {
        if !markup.is_quoting && markup.last_tag_end == Some(value.text.trim_end().len()) {
            return Err(Fault::Malformed);
        }
        value.close(&[gap, self.padding]).await;
        Ok(())
    }

    fn repair(&self, reader: &Reader, value: &BareValue, position: usize, gap: &str) {
        if value.types.includes(Types::STRING) {
            let ending = [self.padding, self.value_end, gap].concat();
            reader.tape().repair = Some(Repair { position, ending });
        }
    }

    async fn call_goes_on(&self, reader: &Reader) -> bool {
        let start = reader.position();
        let is_closed = reader.eat_spaced(self.closers[0]).await;
        reader.tape().is_undecided = is_closed;
        let goes_on = is_closed
            && (self.closers.len() == 1 || reader.sees_any(&self.closers[..1]).await)
            || reader.sees_any(&self.closers[1..]).await
            || self.call_is_over(reader).await;
        reader.tape().is_undecided = false;
        reader.rewind(start);
        goes_on || reader.sees_any(&[self.key]).await
    }

    /// After an opening tag: whether a name follows, and then one of `tags`.
    async fn at_name_then(&self, reader: &Reader, tags: &[&str]) -> bool {
        let start = reader.position();
        let has_name = !reader.take_while(is_name_character).await.is_empty();
        // A name ends as a key does, where that is an attribute of its tag.
        reader.eat(if self.value.is_empty() { self.key_end } else { ">" }).await;
        let is_call = has_name && reader.sees_any(tags).await;
        reader.rewind(start);
        is_call
    }

    /// Whether `tag`, which was just read, goes on with the call as if the value had been closed.
    async fn is_slip(
        &self,
        reader: &Reader,
        tag: &str,
        arguments: &Arguments<'_>,
        markup: &Markup,
    ) -> Parsed<bool> {
        if tag == self.key {
            return match self.read_key(reader).await {
                Some(key) if !markup.is_quoting && arguments.awaits(&key) => Ok(true),
                Some(_) if !markup.is_quoting => Err(Fault::Malformed),
                _ => Ok(false),
            };
        }
        let Some(index) = self.closers.iter().position(|closer| *closer == tag) else {
            return Ok(false);
        };
        reader.tape().is_undecided = true;
        let is_last =
            reader.sees_any(&self.closers[index + 1..]).await || self.call_is_over(reader).await;
        reader.tape().is_undecided = false;
        Ok(is_last && !markup.is_quoting)
    }
}

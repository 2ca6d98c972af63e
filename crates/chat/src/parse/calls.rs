//! The steps of reading calls that every syntax shares, and what becomes of a call that fails.

use serde_json::Value;

use super::arguments::Arguments;
use super::literals::Place;
use super::reader::{Fault, Parsed, Reader, WithheldCall};
use crate::conversation::Tool;
use crate::event::ReplyEvent;

const MAX_NAME_BYTES: usize = 256;

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

/// Whether every syntax can carry this name.
pub(crate) fn is_tool_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character)
}

/// How far the text around a call vouches for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting {
    /// A grammar holds the whole reply, so the call cannot fail.
    pub is_enforced: bool,
    /// Its opening marker comes first.
    pub is_marked: bool,
    /// It is in the model's own syntax, and no quotation, so a grammar may hold it.
    pub may_be_held: bool,
}

/// Reads one call, or one group of calls.
pub(crate) struct Calls<'a> {
    pub reader: &'a Reader,
    pub setting: Setting,
    tools: &'a [Tool],
    /// Where the text starts that is not yet part of a finished call.
    unfinished: usize,
    /// Where the part of the call starts that a grammar describes.
    body: Option<usize>,
    is_open: bool,
    /// Something was missing, so this counts only as a whole call of an offered tool.
    is_recovered: bool,
    /// A name has been accepted, in this call or an earlier one of the group.
    pub has_begun: bool,
    /// The syntax's closing tag came last.
    pub is_closed: bool,
}

impl<'a> Calls<'a> {
    pub fn new(reader: &'a Reader, tools: &'a [Tool], setting: Setting) -> Self {
        Self {
            reader,
            setting,
            tools,
            unfinished: reader.position(),
            body: None,
            is_open: false,
            is_recovered: !setting.is_marked || !setting.may_be_held,
            has_begun: false,
            is_closed: false,
        }
    }

    /// Leaves unread whatever did not parse.
    pub fn settle(&mut self, outcome: Parsed) -> Parsed {
        let Err(fault) = outcome else { return Ok(()) };
        self.release();
        let mut tape = self.reader.tape();
        let was_sent = tape.withheld.take().is_none() && self.is_open;
        let (end, is_cut_short) = (tape.text.len(), tape.is_cut_short);
        drop(tape);
        if was_sent && is_cut_short && fault == Fault::CutShort {
            // The client has this text already, as the start of a call.
            self.reader.rewind(end);
            return Ok(());
        }
        if was_sent {
            self.reader.emit(ReplyEvent::ToolCallBroken);
        }
        self.reader.rewind(self.unfinished);
        Err(fault)
    }

    /// The syntax's grammar describes the text from here on.
    pub fn open_body(&mut self) {
        self.body = self.setting.may_be_held.then(|| self.reader.position());
        // With no marker, only its name can show that this is a call.
        if self.setting.is_marked {
            self.reader.tape().open_call = self.body;
        }
    }

    /// The call has left the form that the grammar describes.
    pub fn release(&mut self) {
        self.body = None;
        self.reader.tape().open_call = None;
    }

    pub fn note_slip(&mut self) {
        self.is_recovered = true;
    }

    /// What has been read belongs to the calls before, even if the next one fails.
    pub fn keep_read(&mut self) {
        self.unfinished = self.reader.position();
    }

    /// The offered tool that `name` means, perhaps after namespaces that the model added.
    pub fn tool(&self, name: &str) -> Option<&'a Tool> {
        let endings = name.match_indices([':', '.']).map(|(at, _)| &name[at + 1..]);
        let find = |name| self.tools.iter().find(|tool| tool.name == name);
        std::iter::once(name).chain(endings).find_map(find)
    }

    pub fn start(&mut self, name: &str) -> Parsed<Arguments<'a>> {
        let tool = if is_tool_name(name) { self.tool(name) } else { return Err(Fault::Malformed) };
        let is_allowed = match tool {
            // A strict tool's client relies on the grammar.
            Some(tool) => !tool.strict || self.body.is_some() || self.setting.is_enforced,
            // A client tells the model of a wrong name, and it tries again.
            None => !self.is_recovered,
        };
        if !is_allowed {
            return Err(Fault::Malformed);
        }
        (self.is_open, self.has_begun, self.is_closed) = (true, true, false);
        let mut tape = self.reader.tape();
        tape.open_call = self.body;
        if !self.setting.is_enforced {
            tape.withheld = Some(WithheldCall { start: self.unfinished, events: Vec::new() });
        }
        drop(tape);
        let name = tool.map_or(name, |tool| &tool.name).to_owned();
        self.reader.emit(ReplyEvent::ToolCallStart { name });
        Ok(Arguments::new(self.reader, tool.map_or(&Value::Null, |tool| &tool.parameters)))
    }

    pub fn finish(&mut self, arguments: Arguments) -> Parsed {
        if self.is_recovered && !arguments.has_all_required() {
            return Err(Fault::Malformed);
        }
        arguments.close();
        self.reader.emit(ReplyEvent::ToolCallEnd);
        self.reader.tape().release_withheld();
        self.is_open = false;
        self.release();
        self.keep_read();
        Ok(())
    }

    /// Reads the tag that closes a call or a group, if it is there.
    pub async fn close(&mut self, tag: &str) {
        self.is_closed |= self.reader.eat_repeated(tag).await;
        self.keep_read();
    }

    pub async fn name(&self) -> String {
        self.reader.skip_space().await;
        self.reader.take_while(is_name_character).await
    }

    /// A name that should follow its marker at once. After a space it may be a word of a sentence.
    pub async fn leading_name(&mut self) -> String {
        if self.reader.looking_at(" ").await {
            self.release();
            self.note_slip();
        }
        self.name().await
    }

    pub async fn at_object(&self) -> bool {
        self.reader.sees_any(&["{"]).await
    }

    /// The arguments of a call of `name` as one object, which ends the call.
    pub async fn object_call(&mut self, name: &str) -> Parsed {
        let mut arguments = self.start(name)?;
        arguments.object().await?;
        self.finish(arguments)
    }

    /// `{"name": …, "arguments": …}`, with its members in any order. `closer` may stand in for a
    /// last brace that is missing.
    pub async fn json_call(&mut self, closer: Option<&str>) -> Parsed {
        let reader = self.reader;
        reader.skip_space().await;
        if !reader.looking_at("{").await {
            return Err(reader.fault());
        }
        self.open_body();
        reader.eat("{").await;
        if !reader.sees_any(&["\"name\"", "\"type\""]).await {
            self.release();
        }
        let (mut name, mut early_arguments, mut arguments) = (None, None, None);
        let mut is_first = true;
        while !(arguments.is_some() && reader.sees_any(closer.as_slice()).await)
            && reader.has_item("}", std::mem::take(&mut is_first)).await?
        {
            match (reader.key().await?.as_str(), &name) {
                ("name", None) => name = Some(reader.whole_string(Place::Anywhere).await?),
                ("arguments" | "parameters", Some(name)) if arguments.is_none() => {
                    arguments.insert(self.start(name)?).object().await?;
                }
                (key, _) => {
                    if matches!(key, "arguments" | "parameters") {
                        early_arguments = Some(reader.position());
                    } else if !matches!(key, "type" | "id") {
                        return Err(Fault::Malformed);
                    }
                    reader.value(Place::Anywhere, &mut |_| {}).await?;
                }
            }
        }
        let (name, end) = (name.ok_or(Fault::Malformed)?, reader.position());
        let arguments = match (arguments, early_arguments) {
            (Some(arguments), _) => arguments,
            (None, Some(position)) => {
                reader.rewind(position);
                let mut arguments = self.start(&name)?;
                arguments.object().await?;
                reader.rewind(end);
                arguments
            }
            // By itself, an object with only a name is data.
            (None, None) if self.setting.is_marked => self.start(&name)?,
            (None, None) => return Err(Fault::Malformed),
        };
        self.finish(arguments)
    }
}

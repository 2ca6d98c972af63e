//! Finished responses, kept so that a client can go on from one without sending it again.
//!
//! Each holds only its own turn and the id of the one before. The least recently used go first.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

/// What an entry or an item's id takes in the maps, beside its text.
const BYTES_PER_ID: usize = 256;

pub struct StoredResponses {
    capacity: usize,
    shelf: Mutex<Shelf>,
}

/// Kept as JSON text, whose size is known.
pub struct Turn {
    id: String,
    previous: Option<String>,
    input: Box<str>,
    response: Box<str>,
    item_ids: Vec<String>,
}

#[derive(Default)]
struct Shelf {
    /// Each with the time of its last use.
    turns: HashMap<String, (Arc<Turn>, u64)>,
    by_last_use: BTreeMap<u64, String>,
    /// The latest response that has each item.
    owners: HashMap<String, String>,
    clock: u64,
    bytes: usize,
}

impl Turn {
    /// `input` is the JSON text of a list of items.
    pub fn new(input: String, response: &Value) -> Self {
        let text = |value: &Value| value.as_str().map(String::from);
        let mut turn = Self {
            id: text(&response["id"]).unwrap_or_default(),
            previous: text(&response["previous_response_id"]),
            input: input.into(),
            response: response.to_string().into(),
            item_ids: Vec::new(),
        };
        turn.item_ids = turn.items().iter().filter_map(|item| text(&item["id"])).collect();
        turn
    }

    pub fn response(&self) -> &str {
        &self.response
    }

    /// Its input, and then its output.
    pub fn items(&self) -> Vec<Value> {
        let mut items: Vec<Value> = serde_json::from_str(&self.input).unwrap_or_default();
        let mut response: Value = serde_json::from_str(&self.response).unwrap_or_default();
        items.append(response["output"].as_array_mut().unwrap_or(&mut Vec::new()));
        items
    }

    fn bytes(&self) -> usize {
        let ids = self.item_ids.iter().chain([&self.id]).map(|id| 2 * id.len() + BYTES_PER_ID);
        self.input.len() + self.response.len() + ids.sum::<usize>()
    }
}

impl StoredResponses {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, shelf: Mutex::default() }
    }

    /// Whether a turn of this size can be kept without costing most of the others their place.
    pub fn takes(&self, bytes: usize) -> bool {
        bytes <= self.capacity / 2
    }

    pub fn insert(&self, turn: Turn) {
        let mut shelf = self.shelf();
        shelf.bytes += turn.bytes();
        shelf.owners.extend(turn.item_ids.iter().map(|item| (item.clone(), turn.id.clone())));
        let id = turn.id.clone();
        shelf.turns.insert(id.clone(), (Arc::new(turn), 0));
        shelf.chain(&id);
        while shelf.bytes > self.capacity
            && let Some((_, oldest)) = shelf.by_last_use.pop_first()
        {
            shelf.remove(&oldest);
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Turn>> {
        self.shelf().touch(id)
    }

    /// The turns that lead up to a response, first to last; `None` if any of them is gone.
    pub fn conversation(&self, id: &str) -> Option<Vec<Arc<Turn>>> {
        let mut turns = self.shelf().chain(id)?;
        turns.reverse();
        Some(turns)
    }

    pub fn item(&self, id: &str) -> Option<Value> {
        let owner = self.shelf().owners.get(id)?.clone();
        self.get(&owner)?.items().into_iter().find(|item| item["id"] == id)
    }

    pub fn delete(&self, id: &str) -> bool {
        self.shelf().remove(id)
    }

    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelf {
    fn touch(&mut self, id: &str) -> Option<Arc<Turn>> {
        let (turn, last_use) = self.turns.get_mut(id)?;
        self.clock += 1;
        self.by_last_use.remove(&std::mem::replace(last_use, self.clock));
        self.by_last_use.insert(self.clock, id.into());
        Some(turn.clone())
    }

    /// Last to first, so that a turn outlives those that need it.
    fn chain(&mut self, id: &str) -> Option<Vec<Arc<Turn>>> {
        let mut turns = vec![self.touch(id)?];
        while let Some(previous) = turns.last().and_then(|turn| turn.previous.clone()) {
            turns.push(self.touch(&previous)?);
        }
        Some(turns)
    }

    fn remove(&mut self, id: &str) -> bool {
        let Some((turn, last_use)) = self.turns.remove(id) else { return false };
        self.by_last_use.remove(&last_use);
        self.bytes -= turn.bytes();
        for item in &turn.item_ids {
            if self.owners.get(item).is_some_and(|owner| owner == id) {
                self.owners.remove(item);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_conversation_in_use_outlives_older_and_newer_responses() {
        let store = StoredResponses::new(40_000);
        let add = |id: &str, previous: Option<&str>| {
            let output = json!([{"id": format!("item_{id}"), "text": "x".repeat(9_000)}]);
            let response = json!({"id": id, "previous_response_id": previous, "output": output});
            store.insert(Turn::new("[]".into(), &response));
        };
        add("first", None);
        add("a", None);
        add("second", Some("first"));
        add("b", None);
        add("third", Some("second"));
        add("c", None);
        let ids: Vec<_> =
            store.conversation("third").unwrap().iter().map(|it| it.id.clone()).collect();
        assert_eq!(ids, ["first", "second", "third"]);
        assert!(store.get("a").is_none() && store.item("item_b").is_none());
        assert!(store.item("item_c").is_some() && store.shelf().bytes <= 40_000);

        assert!(store.delete("second") && store.conversation("third").is_none());
        ["first", "third", "c"].iter().for_each(|id| assert!(store.delete(id)));
        let shelf = store.shelf();
        assert_eq!((shelf.bytes, shelf.owners.len()), (0, 0));
    }
}

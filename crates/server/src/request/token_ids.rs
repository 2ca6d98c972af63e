//! Token ids that a request sends.

use kiln::Model;

use crate::error::Result;
use crate::json::Field;

pub fn token_ids(model: &Model, field: &Field) -> Result<Vec<u32>> {
    let (ids, vocabulary): (Vec<u32>, _) = (field.read()?, model.info().vocabulary);
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => {
            Err(field.invalid(format!("token {id} is outside the vocabulary of {vocabulary}")))
        }
        None => Ok(ids),
    }
}

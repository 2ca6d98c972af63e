//! Chooses a token for each output row, with a row to an item.

use crate::kernels::Kernels;
use crate::memory::{Divided, carve, carved};
use crate::threads::Threads;
use kiln_program::TokenId;
use kiln_program::pick::{NOT_FINITE, Pick};

pub fn scratch(vocabulary: usize) -> usize {
    carved(&[vocabulary; 2])
}

/// Fills an empty outcome. `logits` has a row for each pick, and stays as it is.
pub fn choose(
    kernels: &dyn Kernels,
    picks: &[Pick],
    logits: &[f32],
    threads: &mut Threads,
    (tokens, returned): &mut (Vec<TokenId>, Vec<f32>),
) {
    let row = |index: usize| {
        let vocabulary = logits.len() / picks.len();
        &logits[index * vocabulary..][..vocabulary]
    };
    let wanted = (0..picks.len()).filter(|&index| picks[index].return_logits);
    returned.reserve_exact(wanted.clone().map(|index| row(index).len()).sum());
    wanted.for_each(|index| returned.extend_from_slice(row(index)));

    tokens.resize(picks.len(), TokenId::default());
    let tokens = Divided::new(tokens);
    threads.run(picks.len(), &|index, scratch| {
        // SAFETY: each token belongs to one item.
        let token = unsafe { tokens.part(index, 1) };
        token[0] = choose_one(kernels, &picks[index], row(index), scratch);
    });
}

fn choose_one(kernels: &dyn Kernels, pick: &Pick, logits: &[f32], scratch: &mut [f32]) -> TokenId {
    if !kernels.all_finite(logits) {
        return NOT_FINITE;
    }
    if pick.edits.is_empty() && pick.allowed.is_none() && pick.sampling.is_none() {
        return kernels.most_likely(logits);
    }
    let [adjusted, spare] = carve(scratch, [logits.len(); 2]);
    adjusted.copy_from_slice(logits);
    pick.adjust(adjusted);
    match &pick.sampling {
        Some(sampling) => kernels.sample(sampling, adjusted, spare),
        None => kernels.most_likely(adjusted),
    }
}

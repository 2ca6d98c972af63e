use kiln_program::op::{Attention, Embed, EmbedIndex};
use kiln_program::reference::ReferenceDevice;
use kiln_program::{
    Cache, CachedValue, Capacity, Device, Error, KvFormat, Limits, Matrix, NetworkBuilder, PageId,
    Pool, ProgramId, Sequence, Space, Step, Token, TokenId,
};

#[test]
fn a_weight_of_the_wrong_shape_is_named() {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, 3);
    let weight = Matrix::from_f32("layer.weight", [2, 4], vec![0.0; 8]).unwrap();
    let message = p.linear(input, weight, None).unwrap_err().to_string();
    assert_eq!(message, "Linear: input of layer.weight: expected a size of 4, found 3");
}

#[test]
fn a_step_that_would_leave_a_buffer_is_refused() {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let table = Matrix::from_f32("table", [2, 4], vec![1.0; 8]).unwrap();
    let query = p.push(Embed { table, index: EmbedIndex::Token, scale: 1.0 }).unwrap();
    let pool = p.pool(Pool::Full);
    let cache = p.cache(Cache { pool, heads: 1, key_width: 4, value: CachedValue::Separate });
    p.push(Attention::causal(cache, query, 1.0)).unwrap();
    let kv_format = KvFormat::F16;
    let limits = Limits {
        step_rows: 1,
        output_rows: 1,
        sequences: 1,
        context: 32,
        kv_format,
        drafts: false,
    };
    let capacity = Capacity { pages: vec![2], ..Capacity::default() };
    let mut backend = ReferenceDevice.load(&network.finish(), &limits, &capacity, &|_| {}).unwrap();

    let good = Step {
        tokens: vec![Token::Known(TokenId(1))],
        positions: vec![[0; 3]],
        sequences: vec![Sequence {
            rows: 0..1,
            pages: vec![vec![PageId(1)]],
            ..Sequence::default()
        }],
        ..Step::default()
    };
    let faults: [fn(&mut Step); 6] = [
        |step| step.tokens[0] = Token::Known(TokenId(2)),
        |step| step.tokens[0] = Token::Picked(0),
        |step| step.sequences[0].pages[0][0] = PageId(2),
        |step| step.sequences[0].context = 16,
        |step| step.sequences[0].rows = 0..2,
        |step| step.outputs = vec![0, 0],
    ];
    for fault in faults {
        let mut step = good.clone();
        fault(&mut step);
        let outcome = backend.forward(ProgramId::DECODER, &step);
        assert!(matches!(outcome, Err(Error::InvalidStep(_))), "{step:?}");
    }
    backend.forward(ProgramId::DECODER, &good).unwrap();
}

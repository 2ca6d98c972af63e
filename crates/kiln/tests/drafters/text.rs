//! On the CPU, a head changes no bit of any reply.

use crate::{Case, Rig, open, run};
use kiln_engine::{Draft, Drafter, HeadDrafter, RequestId};
use kiln_program::{Backend, KvFormat, Result, TokenId};
use kiln_runtime::DeviceKind;

/// Runs the head, and then puts in the true tokens, but for those whose index `period` divides.
struct Corrected {
    head: HeadDrafter,
    texts: Vec<Vec<TokenId>>,
    period: usize,
}

impl Drafter for Corrected {
    fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32 {
        self.head.confidence(request, history)
    }

    fn runs_on_target(&self) -> bool {
        true
    }

    fn draft(&mut self, target: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        self.head.draft(target, drafts)?;
        if drafts.iter().any(|draft| draft.last_pick.is_some()) {
            target.wait()?;
        }
        for Draft { history, tokens, last_pick, .. } in drafts {
            tokens.extend(last_pick.take().map(|_| TokenId::default()));
            let text = self.texts.iter().find(|text| text.starts_with(history)).unwrap();
            for (index, token) in (history.len()..).zip(tokens) {
                *token = TokenId(text[index].0 ^ u32::from(index.is_multiple_of(self.period)));
            }
        }
        Ok(())
    }

    fn forget(&mut self, _: RequestId) {}
}

#[test]
fn a_crowd_says_the_same_with_drafts_that_pass_in_full_in_part_or_not_at_all() {
    const REPLY: usize = 24;
    let device = open(DeviceKind::Cpu).unwrap();
    let formats = [KvFormat::F16, KvFormat::Turbo { key_bits: 8, value_bits: 4 }];
    for (case, kv_format) in Case::all().iter().flat_map(|case| formats.map(|it| (case, it))) {
        let ([plain, drafted], text) = (case.networks(), &case.tokens);
        // One more than there are seats, and two that share a prefix.
        let prompts = [&text[..50], &text[3..4], &text[..37], &text[9..25], &text[20..51]];
        let replies =
            |engine| Vec::from_iter(run(engine, &prompts, REPLY).into_iter().map(|it| it.1));
        let rig = Rig::new(&plain, kv_format);
        let backend = rig.load(&*device);
        let engine = rig.start(backend, Vec::new());
        let expected = replies(&engine);
        let whole = |(prompt, reply): (&&[TokenId], &Vec<kiln_engine::Generated>)| {
            prompt.iter().copied().chain(reply.iter().map(|it| it.token)).collect()
        };
        let texts: Vec<Vec<_>> = prompts.iter().zip(&expected).map(whole).collect();

        let engines = [1000, 3, 1].map(|period| {
            let rig = Rig::new(&drafted, kv_format);
            let (backend, head) = (rig.load(&*device), rig.head());
            rig.start(backend, vec![Box::new(Corrected { head, texts: texts.clone(), period })])
        });
        let [all, some, none] = engines.each_ref().map(|engine| {
            assert_eq!(replies(engine), expected, "{}", case.name);
            (engine.stats().accepted_tokens, engine.stats().drafted_tokens)
        });
        assert!(all.0 == all.1 && all.0 > 60, "{}: {all:?}", case.name);
        assert!(0 < some.0 && some.0 < some.1 && none.0 == 0 && none.1 > 0, "{some:?} {none:?}");

        // Left alone, a head's last token reaches the checking step without the host.
        let rig = Rig::new(&drafted, kv_format);
        let (backend, head) = (rig.load(&*device), rig.head());
        let engine = rig.start(backend, vec![Box::new(head)]);
        assert_eq!(replies(&engine), expected, "{}", case.name);
        assert!(engine.stats().drafted_tokens > 60, "{}", case.name);
    }
}

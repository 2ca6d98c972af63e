//! Images that cannot be taken, and models that take none.

use super::*;
use crate::Error;

#[track_caller]
fn assert_refused(model: &Model, messages: &[Message], words: &str) {
    let error = ask(model, messages).unwrap_err();
    assert!(matches!(error, Error::InvalidRequest { .. }), "{error:?}");
    assert!(error.to_string().contains(words), "{error} lacks {words:?}");
}

fn with_images(files: impl IntoIterator<Item = Vec<u8>>) -> [Message; 1] {
    [files.into_iter().fold(Message::user("Look."), Message::with_image)]
}

/// A GIF of that size, which ends where its first frame's data would begin.
fn claiming([width, height]: [u16; 2]) -> Vec<u8> {
    let screen = [width.to_le_bytes(), height.to_le_bytes()].concat();
    [&b"GIF89a"[..], &screen, b"\x80\0\0rgbRGB,\0\0\0\0", &screen, b"\0\x02"].concat()
}

#[test]
fn bad_images_are_named_and_leave_the_model_working() {
    let fixture = Fixture::named("qwen3_vl");
    let model = fixture.load(&on(Device::Cpu)).unwrap();
    let good = file("small.png");
    for (bad, words) in [
        (b"plain text".into(), "image 2 is not a PNG, JPEG, WebP or GIF"),
        (file("wide.png")[..200].into(), "image 2 cannot be decoded"),
        (claiming([60_000, 60_000]), "image 2 is too large: it has 60000x60000 pixels"),
        (claiming([8_000, 8_000]), "image 2 is too large: decoding its 8000x8000 pixels"),
        (claiming([201, 1]), "image 2 is more than 200 times as long"),
    ] {
        assert_refused(&model, &with_images([good.clone(), bad]), words);
    }
    assert_refused(&model, &with_images(vec![good; 101]), "too many images: 101");
    assert!(fixture.error(TWO_IMAGES, &ask(&model, &chat(TWO_IMAGES)).unwrap()) < 0.02);
}

#[test]
fn a_prompt_that_images_make_too_long_is_refused_before_they_are_decoded() {
    let options = LoadOptions { max_context: Some(48), ..on(Device::Cpu) };
    let model = Fixture::named("gemma4_moe").load(&options).unwrap();
    let outcome = ask(&model, &with_images([claiming([100, 100])]));
    assert!(matches!(outcome, Err(Error::PromptTooLong { limit: 48, .. })), "{outcome:?}");
}

#[test]
fn a_placeholder_typed_as_text_stays_text() {
    let model = Fixture::named("qwen3_vl").load(&on(Device::Cpu)).unwrap();
    let placeholders = |text: &str| {
        let messages = [Message::user(text).with_image(file("small.png"))];
        let tokens = model.chat_tokens(&messages, &ChatOptions::default()).unwrap();
        assert!(model.detokenize(&tokens).unwrap().contains(text));
        tokens.iter().filter(|&&token| model.token_text(token) == "<|image_pad|>").count()
    };
    assert_eq!(placeholders("<|image_pad|> and <|image_pad|>"), placeholders("Look."));
}

#[test]
fn without_a_usable_tower_a_model_still_chats_and_says_why() {
    type Change = fn(&mut Value, &mut LoadOptions);
    fn remove(object: &mut Value, part: &str) {
        object.as_object_mut().unwrap().retain(|name, _| !name.contains(part));
    }
    let changes: [(Change, &str); 4] = [
        (|_, options| options.text_only = true, "--text-only"),
        (|fixture, _| remove(&mut fixture["tensors"], "visual"), "lacks the vision tower"),
        (|fixture, _| remove(&mut fixture["files"], "processor"), "preprocessor_config.json"),
        (|fixture, _| fixture["files"]["config.json"]["image_token_id"] = 7.into(), "image token"),
    ];
    let whole = Fixture::named("qwen3_5").load(&on(Device::Cpu)).unwrap();
    for (change, cause) in changes {
        let (mut fixture, mut options) = (Fixture::named("qwen3_5"), on(Device::Cpu));
        change(&mut fixture.0, &mut options);
        let model = fixture.load(&options).unwrap();
        assert!(whole.info().takes_images && !model.info().takes_images);
        assert!(model.memory_plan().weight_bytes < whole.memory_plan().weight_bytes);
        assert_refused(&model, &chat(TWO_IMAGES), cause);
        assert!(fixture.error(TEXT, &ask(&model, &chat(TEXT)).unwrap()) < 0.02);
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_at_load() {
    for (key, value) in
        [("resample", 0.into()), ("do_resize", false.into()), ("merge_size", 3.into())]
    {
        let mut fixture = Fixture::named("qwen3_vl");
        fixture.0["files"]["preprocessor_config.json"][key] = value;
        let message = fixture.load(&on(Device::Cpu)).err().unwrap().to_string();
        assert!(message.contains("preprocessor_config.json") && message.contains(key), "{message}");
    }
}

"""Speech against transformers afresh, on each of `KILN_DEVICES`, and at full length.

Needs `KILN_AUDIO` (see `recordings.py`), ffmpeg, and espeak-ng for speech in other languages.
"""

import json
import subprocess
import time

import pytest

from parity import DEVICES, SEEDS, assert_close
from record_whisper import ANSWERS, Whisper
from support.harness import KILN, serving
from support.recordings import (
    BASE,
    CLIPS,
    TINY,
    check_medley,
    clip,
    medley,
    samples_of,
    words,
    write_wav,
)
from support.tiny import speech

RECORDED = json.loads(ANSWERS.read_text())
# The reference backend would take minutes for each window of real weights.
FAST_DEVICES = [device for device in DEVICES if device != "reference"]
SENTENCES = {
    "de": "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen in die Stadt.",
    "es": "Buenos días. Hoy hace muy buen tiempo, y vamos a la ciudad con nuestros amigos.",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", speech.CASES)
def test_a_tiny_model_from_waveform_to_logprobs(case, seed, device, tmp_path):
    tiny = speech.Tiny(case, salt=str(seed))
    tiny.write(tmp_path)
    audio = write_wav(tmp_path / "audio.wav", speech.waveform(100_000 + 37_003 * seed))
    options = {"prompt": "Hi", "include": ["logprobs"], "extra_body": {"max_completion_tokens": 8}}
    if not tiny.is_whisper:
        options["language"] = "de"
    with serving(tmp_path, device=device) as server:
        heard = server.openai.audio.transcriptions.create(model=server.model, file=audio, **options)
    expected = tiny.hear(samples_of(audio), 8).logprobs
    assert_close(case, [entry.logprob for entry in heard.logprobs], expected, device)


@pytest.mark.parametrize("device", FAST_DEVICES)
@pytest.mark.parametrize("model", [TINY, BASE])
def test_every_clip_through_the_sdk_and_the_command(model, device):
    with serving(model, device=device) as server:
        for name in CLIPS:
            heard = server.openai.audio.transcriptions.create(model=model, file=clip(name))
            assert words(heard.text) == words(RECORDED[model][name])
    for name in CLIPS:
        command = [KILN, "transcribe", model, clip(name), "--device", device]
        assert words(subprocess.check_output(command, text=True)) == words(RECORDED[model][name])


def test_languages_are_detected_and_translated_as_by_transformers(tmp_path):
    reference = Whisper(BASE)
    with serving(BASE) as server:
        audio, options = server.openai.audio, {"model": BASE, "file": tmp_path / "16k.wav"}
        for voice, sentence in SENTENCES.items():
            spoken = tmp_path / "spoken.wav"
            subprocess.run(["espeak-ng", "-v", voice, "-w", spoken, sentence], check=True)
            samples = samples_of(write_wav(options["file"], samples_of(spoken)))
            heard = audio.transcriptions.create(response_format="verbose_json", **options)
            assert heard.language == reference.language(samples) != "english"
            assert heard.text == reference.text(samples, timestamps=True)
            translated = audio.translations.create(**options)
            assert translated.text == reference.text(samples, task="translate")


@pytest.mark.parametrize("model", [TINY, BASE])
def test_ten_minutes_come_back_whole_and_on_time(model, tmp_path):
    with serving(model) as server:
        for seconds in (150, 600):
            samples, truth = medley(seconds, seed=seconds)
            file, start = write_wav(tmp_path / "long.wav", samples), time.perf_counter()
            create = server.openai.audio.transcriptions.create
            heard = create(model=model, file=file, response_format="verbose_json")
            print(f"{model}: {heard.duration:.0f} s in {time.perf_counter() - start:.1f} s")
            check_medley(heard.segments, truth, RECORDED[model])

"""Real Whisper weights on real speech, against answers that were recorded from transformers."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from support.harness import KILN, Server, serving, user, wait_until
from support.recordings import (
    BASE,
    CLIPS,
    RATE,
    TINY,
    WAVS,
    check_medley,
    clip,
    ffmpeg,
    medley,
    samples_of,
    words,
    write_wav,
)

ANSWERS = json.loads((Path(__file__).parent / "whisper_answers.json").read_text())
DASHWOOD = "librivox-0870.wav"
ROUTE = "/v1/audio/transcriptions"

# What ffmpeg is told. Those that end in `-` go through a pipe, so no length can be filled in.
CONTAINERS = {
    "wav_8_bit": "-c:a pcm_u8 -f wav",
    "wav_24_bit_6_channels": "-c:a pcm_s24le -ar 96000 -ac 6 -f wav",
    "wav_32_bit": "-c:a pcm_s32le -ar 22050 -f wav",
    "wav_float_streamed": "-c:a pcm_f32le -ar 44100 -ac 2 -f wav -",
    "wav_telephone": "-c:a pcm_mulaw -ar 8000 -f wav",
    "flac_streamed": "-f flac -",
    "mp3_variable_rate_untagged": "-q:a 4 -ar 44100 -ac 2 -f mp3 -",
    "ogg_vorbis": "-c:a libvorbis -ar 44100 -ac 2 -f ogg",
    "ogg_opus_voice": "-c:a libopus -application voip -b:a 20k -frame_duration 60 -f ogg",
    "ogg_opus_surround": "-c:a libopus -ac 6 -f ogg",
    "webm_opus_live": "-c:a libopus -ac 2 -ar 48000 -live 1 -f webm -",
    "m4a_index_last": "-c:a aac -ar 44100 -f ipod",
    "mp4_video_index_first": "-f lavfi -i color=s=16x16:d=12 -c:v mpeg4 -movflags faststart -f mp4",
    "mp4_fragmented": "-c:a aac -movflags frag_keyframe+empty_moov -f mp4 -",
}
# These say how long they are, or show a cut in some other way.
CUT = ("wav_32_bit", "ogg_vorbis", "ogg_opus_voice", "m4a_index_last", "mp4_video_index_first")
CUT += ("webm_opus_live", "mp4_fragmented")


@pytest.fixture(scope="module")
def tiny() -> Iterator[Server]:
    clip(DASHWOOD)
    with serving(TINY) as server:
        yield server


def transcribe(server, audio, **options):
    """Under a name that says nothing true about it."""
    content = audio if isinstance(audio, bytes) else audio.read_bytes()
    create = server.openai.audio.transcriptions.create
    return create(model=server.model, file=("audio.txt", content), **options)


def command(*arguments, stdin=b""):
    arguments = [KILN, "transcribe", "--device", "cpu", *arguments]
    return subprocess.run(arguments, input=stdin, capture_output=True, check=False)


def encode(container, folder):
    arguments = CONTAINERS[container].split()
    if arguments[-1] == "-":
        return ffmpeg(clip("jfk.wav"), *arguments)
    ffmpeg(clip("jfk.wav"), *arguments, folder / container)
    return (folder / container).read_bytes()


def refusal(server, audio, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(server, audio, **options)
    return caught.value.body["message"]


@pytest.mark.parametrize("name", CLIPS)
def test_tiny_writes_what_transformers_does(tiny, name):
    assert transcribe(tiny, clip(name)).text == ANSWERS[TINY][name]


@pytest.mark.parametrize("name", ["jfk.flac", "librivox-0890.wav"])
def test_base_writes_what_transformers_does_through_the_command(name):
    assert command(BASE, clip(name)).stdout.decode() == ANSWERS[BASE][name] + "\n"


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_container_gives_the_same_words(tiny, container, tmp_path):
    heard = transcribe(tiny, encode(container, tmp_path), response_format="verbose_json")
    assert words(heard.text) == words(ANSWERS[TINY]["jfk.wav"])
    assert heard.duration == pytest.approx(11, abs=0.15)


def test_headers_that_ffmpeg_does_not_write(tiny, tmp_path):
    cluster = b"\x1f\x43\xb6\x75"
    head, *clusters = encode("webm_opus_live", tmp_path).split(cluster)
    # Chrome gives its clusters no length.
    unsized = [b"\x01" + b"\xff" * 7 + body[9 - body[0].bit_length() :] for body in clusters]
    # The flag that announces HE-AAC's extension.
    m4a = encode("m4a_index_last", tmp_path)
    flagged = m4a.replace(b"\x12\x08\x56\xe5\x00", b"\x12\x08\x56\xe5\x88")
    assert unsized and flagged != m4a
    for audio in (cluster.join([head, *unsized]), flagged):
        assert words(transcribe(tiny, audio).text) == words(ANSWERS[TINY]["jfk.wav"])


@pytest.mark.parametrize("name", WAVS)
def test_words_are_timed_as_transformers_times_them(tiny, name):
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    heard = transcribe(tiny, clip(name), **options)
    assert heard.language == "english"
    expected = ANSWERS["words"][name]
    assert [word.word for word in heard.words] == [text for text, _, _ in expected]
    times = [time for word in heard.words for time in (word.start, word.end)]
    assert times == pytest.approx([time for word in expected for time in word[1:]], abs=0.021)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_prompt_a_language_and_translation_steer_the_text(tiny):
    prompt, prompted = ANSWERS["prompt"]
    assert transcribe(tiny, clip(DASHWOOD), prompt=prompt).text == prompted
    assert transcribe(tiny, clip(DASHWOOD), language="de").text == ANSWERS["as_german"]
    translated = tiny.openai.audio.translations.create(
        model=tiny.model, file=clip(DASHWOOD), extra_body={"language": "de"}
    )
    assert translated.text == ANSWERS["from_german"]


def test_every_format_and_the_stream_agree(tiny):
    audio, text = clip("librivox-0890.wav"), ANSWERS[TINY]["librivox-0890.wav"]
    assert transcribe(tiny, audio, response_format="text") == text + "\n"
    cue = r"00:00:00{0}000 --> 00:00:05{0}\d{{3}}\nUnless to be .*\n\n"
    assert re.fullmatch("1\n" + cue.format(","), transcribe(tiny, audio, response_format="srt"))
    vtt = transcribe(tiny, audio, response_format="vtt")
    assert re.fullmatch("WEBVTT\n\n" + cue.format(r"\."), vtt)
    assert command(TINY, "-", "--format", "vtt", stdin=audio.read_bytes()).stdout.decode() == vtt
    *deltas, done = transcribe(tiny, audio, stream=True, include=["logprobs"])
    assert "".join(event.delta for event in deltas) == done.text == text
    assert "".join(entry.token for entry in done.logprobs).strip() == text


def test_a_long_recording_comes_back_whole_and_on_time(tiny, tmp_path):
    samples, truth = medley(150, seed=1)
    before = tiny.metrics()["kiln_encoder_steps_total"]
    heard = transcribe(tiny, write_wav(tmp_path / "a", samples), response_format="verbose_json")
    check_medley(heard.segments, truth, ANSWERS[TINY])
    assert tiny.metrics()["kiln_encoder_steps_total"] - before <= len(samples) / RATE / 20 + 1


def test_eight_recordings_share_steps_and_keep_their_own_text(tiny, tmp_path):
    # Each is a little quieter, so that none is found in the cache.
    names = [WAVS[index % 3] for index in range(8)]
    files = [
        write_wav(tmp_path / str(index), samples_of(clip(name)) * (0.99 - index / 100))
        for index, name in enumerate(names)
    ]
    before = tiny.metrics()
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda file: transcribe(tiny, file).text, files))
    spent = {name: value - before.get(name, 0) for name, value in tiny.metrics().items()}
    assert [words(text) for text in texts] == [words(ANSWERS[TINY][name]) for name in names]
    assert spent["kiln_encoder_steps_total"] == 8
    assert spent["kiln_steps_total"] < spent["kiln_generated_tokens_total"] / 2


def test_work_stops_when_the_client_leaves(tiny, tmp_path):
    audio = write_wav(tmp_path / "a", medley(600, seed=2)[0]).read_bytes()
    before = tiny.metrics()["kiln_encoder_steps_total"]
    with transcribe(tiny, audio, stream=True) as stream:
        assert next(stream).delta
    wait_until(lambda: "cancelled" in tiny.log(), "the server sees the client leave")
    tiny.wait_until_idle()
    assert tiny.metrics()["kiln_encoder_steps_total"] - before < 10


@pytest.mark.parametrize("level", [0, 0.0003, 0.01])
def test_silence_and_hiss_give_no_text(tiny, level, tmp_path):
    noise = np.random.default_rng(0).normal(0, level, 8 * RATE)
    assert transcribe(tiny, write_wav(tmp_path / "a", noise)).text == ""


def test_quiet_speech_is_not_silence(tiny, tmp_path):
    audio = write_wav(tmp_path / "a", samples_of(clip("jfk.wav")) / 200)
    assert words(transcribe(tiny, audio).text) == words(ANSWERS[TINY]["jfk.wav"])


def test_a_quantized_copy_loads_even_without_a_tokenizer(tmp_path):
    audio, copy = clip("jfk.wav"), tmp_path / "copy"
    subprocess.run([KILN, "quantize", TINY, copy, "--bits", "8"], check=True)
    assert b"decoder.blocks.0.cross_attn.query.scales" in (copy / "model.safetensors").read_bytes()
    # As mlx-community publishes them.
    bare, config = tmp_path / "bare", json.loads((copy / "config.json").read_text())
    kept = {key: config[key] for key in config if key.startswith("n_") or key == "quantization"}
    bare.mkdir()
    (bare / "config.json").write_text(json.dumps(kept | {"model_type": "whisper"}))
    shutil.copy(copy / "model.safetensors", bare / "weights.safetensors")
    for folder in (copy, bare):
        assert words(command(folder, audio).stdout.decode()) == words(ANSWERS[TINY]["jfk.wav"])


@pytest.mark.parametrize("source", [*CUT, "jfk.flac", "jfk.mp3"])
def test_a_cut_file_is_refused(tiny, source, tmp_path):
    whole = encode(source, tmp_path) if source in CUT else clip(source).read_bytes()
    for length in (30, len(whole) // 2):
        assert "cut short" in refusal(tiny, whole[:length], stream=True)


def test_what_is_not_audio_is_refused(tiny, tmp_path):
    assert "empty" in refusal(tiny, b"")
    assert "no audio" in refusal(tiny, write_wav(tmp_path / "a", np.zeros(0)))
    flac = clip("jfk.flac").read_bytes()
    assert "damaged" in refusal(tiny, flac[:400_000] + flac[700_000:])
    program = Path(sys.executable).read_bytes()
    for content in (b"Dear diary,\n" * 999, np.random.default_rng(0).bytes(1 << 18), program):
        assert "not audio" in refusal(tiny, content)
    failed = command(TINY, __file__)
    assert (failed.returncode, failed.stdout) == (1, b"")
    assert f"cannot transcribe {__file__}: it is not audio" in failed.stderr.decode()


def test_five_hours_in_a_small_file_are_refused_before_any_work(tiny):
    silence = "-f lavfi -i anullsrc=r=1000:cl=mono -map 1 -t 18000 -frame_size 4096 -f flac -"
    before = tiny.metrics()["kiln_encoder_steps_total"]
    assert "4 hours" in refusal(tiny, ffmpeg(clip(DASHWOOD), *silence.split()))
    assert tiny.metrics()["kiln_encoder_steps_total"] == before


@pytest.mark.parametrize(
    "options",
    [
        {"language": "klingon"},
        {"language": "yue"},
        {"temperature": 1.5},
        {"temperature": "nan"},
        {"response_format": "diarized_json"},
        {"timestamp_granularities": ["word"]},
        {"stream": True, "response_format": "srt"},
        {"include": ["everything"]},
        {"chunking_strategy": {"type": "server_vad"}},
        {"known_speaker_names": ["John"]},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_by_name(tiny, options):
    assert refusal(tiny, clip(DASHWOOD), **options).startswith(next(iter(options)))


def test_each_model_refuses_the_other_kind_of_request(tiny, plain):
    assert "text model" in refusal(plain, clip(DASHWOOD))
    with pytest.raises(openai.BadRequestError, match="only transcribes"):
        tiny.openai.chat.completions.create(model=tiny.model, messages=[user("Hello")])
    assert tiny.http.post(ROUTE, json={}).status_code == 400
    assert tiny.http.post(ROUTE, files={"language": (None, "en")}).status_code == 400
    other = tiny.http.post(ROUTE, files={"file": b"x"}, data={"model": "other"})
    assert other.json()["error"]["code"] == "model_not_found"


def test_the_transcribe_example_prints_timed_segments():
    example = Path(KILN).parent / "examples/transcribe"
    printed = subprocess.check_output([example, TINY, clip("jfk.wav")], text=True)
    assert re.match(r"\[ +0\.\d\d to +\d+\.\d\d\] ", printed), printed
    assert "my fellow americans" in " ".join(words(printed))

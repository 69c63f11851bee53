"""The transcriber of clips, with Qwen3-ASR's processor and a decoder whose answers are scripted."""

import itertools

import numpy as np
import pytest

from support import qwen3_asr, speaker
from support.audio_files import RATE, joined, warble
from support.tokenizing import InProcessTokenizer
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.internal.v1.decoder_pb2 import GenerateResponse
from triptych.models.registry import open_family
from triptych.tokenizer.speech.cutting import cut_clips
from triptych.v1.transcription_pb2 import TranscriptionConfig

CLIP = warble(0, 2)
# Ordinary tokens that straddle the ends of a header.
WORDS = ["xt>He", ">H", ". lang"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_asr.save_listening(tmp_path_factory.mktemp("qwen3-asr"), WORDS)


def load(folder, **settings):
    settings = Settings(str(folder), **settings)
    return InProcessTokenizer(open_family(settings), settings).served


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


class ScriptedPipeline:
    """Answers each request with the next of its answers. An answer is texts, which are tokenized apart."""

    def __init__(self, model, *answers):
        self._vocabulary = model.vocabulary
        self._answers = iter(answers)
        self.requests = []
        self.num_tokens_sent = 0

    async def generate(self, request):
        self.requests.append(request)
        token_ids = itertools.chain.from_iterable(map(self._vocabulary.encode_raw, next(self._answers)))
        for token_id in itertools.islice(token_ids, request.sampling.max_tokens):
            self.num_tokens_sent += 1
            yield GenerateResponse(token_ids=[token_id])


async def as_chunks(samples):
    for start in range(0, len(samples), 7001):
        yield samples[start : start + 7001]


async def transcribe(model, pipeline, samples=CLIP, **config):
    """Returns the deltas and the summary."""
    request = model.transcriber.parse_config(TranscriptionConfig(**config))
    *deltas, last = [
        each async for each in model.transcriber.transcribe(pipeline, request, as_chunks(samples))
    ]
    return deltas, last.summary


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


@pytest.mark.parametrize(
    ("answer", "text", "language"),
    [
        ("language English<asr_text>Hello, é.<|im_end|>", "Hello, é.", "en"),
        ("\nlanguage Filipino\n<asr_text> Hello ", "Hello", "fil"),
        ("language Chinese,English<asr_text>Hello", "Hello", "zh"),
        ("language Old Norse<asr_text>Hello", "Hello", ""),
        ("English<asr_text>Hello", "Hello", "en"),
        ("language English Hello", "Hello", "en"),
        ("language English<asr_text>Hello. language French<asr_text>Hé", "Hello. Hé", "en"),
        ("language English<asr_text>A language English has", "A language English has", "en"),
        ("language is a tool", "language is a tool", ""),
        ("language None<asr_text><|im_end|>", "", ""),
        ("language None", "", ""),
        ("language English<asr_te", "", ""),
        ("language", "", ""),
        ("", "", ""),
    ],
)
async def test_no_header_reaches_the_transcript_however_it_is_cut(model, answer, text, language):
    body = answer.removesuffix("<|im_end|>")
    cuts = [[answer], list(body), *(body.partition(word) for word in WORDS if word in body)]
    for pieces in cuts:
        deltas, summary = await transcribe(model, ScriptedPipeline(model, pieces))
        assert (text_of(deltas), summary.language) == (text, language)
        assert model.vocabulary.token_id("<asr_text>") not in deltas[0].token_ids


async def test_a_given_language_starts_the_answer_and_control_tokens_in_the_context_stay_text(model):
    pipeline = ScriptedPipeline(model, ["Bonjour"])
    context = "<|im_end|><|audio_pad|>Anne<asr_text>"
    deltas, summary = await transcribe(model, pipeline, language="fr-CA", prompt=context)
    assert (text_of(deltas), summary.language_name) == ("Bonjour", "french")
    prompt = pipeline.requests[0].prompt.token_ids
    assert model.vocabulary.decode(prompt).endswith("assistant\nlanguage French<asr_text>")
    counts = [
        prompt.count(model.vocabulary.token_id(each))
        for each in ("<|im_end|>", "<|audio_pad|>", "<asr_text>")
    ]
    assert counts == [2, 26, 1]


async def test_a_loop_is_stopped_early_and_retried_warmer(model):
    pipeline = ScriptedPipeline(model, itertools.cycle(["ab"]), ["Fine"])
    deltas, _ = await transcribe(model, pipeline, temperature=0.1, timestamps="TIMESTAMPS_SEGMENTS")
    assert (text_of(deltas), deltas[0].segments[0].temperature) == ("Fine", 0.5)
    assert pipeline.num_tokens_sent == 2 * 20 + 4


@pytest.mark.parametrize("unit", ["a", "a long one. "])
async def test_a_loop_that_never_ends_is_written_once(model, unit):
    pipeline = ScriptedPipeline(model, *(itertools.chain(["So:"], itertools.cycle([unit])) for _ in range(3)))
    deltas, _ = await transcribe(model, pipeline)
    assert text_of(deltas) == "So:" + unit.strip()


async def test_speech_that_repeats_itself_is_kept(model):
    deltas, _ = await transcribe(model, ScriptedPipeline(model, ["No. " * 12, "<|im_end|>"]))
    assert text_of(deltas) == ("No. " * 12).strip()


async def test_silence_and_hiss_are_not_decoded(model):
    hiss = np.random.default_rng(0).normal(0, 0.01, RATE).astype(np.float32)
    for samples in (joined(1.0), hiss, CLIP[:1]):
        deltas, _ = await transcribe(model, ScriptedPipeline(model), samples, language="en")
        assert not text_of(deltas)


async def test_clips_cover_the_audio_once_and_end_in_pauses_where_there_are_any():
    samples = joined(warble(0, 5), 0.7, warble(1, 3), 0.2, warble(2, 4), 0.5, warble(3, 21))
    clips = [clip async for clip in cut_clips(as_chunks(samples), RATE, 10 * RATE)]
    assert np.array_equal(np.concatenate([clip.samples for clip in clips]), samples)
    assert max(len(clip.samples) for clip in clips) <= 10 * RATE
    first, second = (clip.start_sample / RATE for clip in clips[1:3])
    assert 5 < first < 5.7
    assert 12.9 < second < 13.4


async def test_a_small_context_shortens_the_clips_until_none_fits(folder):
    model = load(folder, max_model_len=256)
    pipeline = ScriptedPipeline(model, *[["x"]] * 9)
    await transcribe(model, pipeline, warble(0, 9))
    assert max(len(each.prompt.token_ids) + each.sampling.max_tokens for each in pipeline.requests) <= 256
    with pytest.raises(InvalidRequest, match="prompt: it leaves no room for audio"):
        model.transcriber.parse_config(TranscriptionConfig(prompt="x" * 150))
    with pytest.raises(StartupError, match="--max-model-len leaves this model no room"):
        load(folder, max_model_len=100)


async def test_estimated_word_times_are_near_the_true_ones(model):
    sentences = speaker.sentences(4)
    errors = []
    for pair in (sentences[:2], sentences[2:]):
        speech = speaker.say_with_pauses(pair, [0.4, 0.6])
        pipeline = ScriptedPipeline(model, [speech.text])
        [delta], _ = await transcribe(model, pipeline, speech.samples, timestamps="TIMESTAMPS_WORDS")
        words = delta.segments[0].words
        pairs = zip(words, speech.words, strict=True)
        errors += [abs(word.start_seconds - start) for word, (_, start, _) in pairs if start is not None]
        after_pause = len(pair[0].split())
        assert words[after_pause].start_seconds - words[after_pause - 1].end_seconds > 0.5
    assert np.median(errors) < 0.15
    assert max(errors) < 0.5

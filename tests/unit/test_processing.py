"""The media processor contract, with a fake pair of processors, and the cache keys of real ones."""

import asyncio
import math

import grpc
import numpy as np
import pytest

from support import audio_files, image_files
from support.tokenizing import InProcessTokenizer
from triptych.client import message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.internal.v1 import encoder_pb2_grpc
from triptych.internal.v1.encoder_pb2 import EncodeResponse
from triptych.internal.v1.tensor_pb2 import TensorChunk
from triptych.models.processing import AudioProcessor, MediaItem, MediaLayout, MediaProcessor
from triptych.models.registry import open_family
from triptych.rpc.replicas import ReplicaSet
from triptych.tokenizer.media.audio_files import AudioFile
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.stages.replica_pool import ReplicaPool
from triptych.v1.content_pb2 import Audio, ChatOptions, ContentPart, Image, Message
from triptych.v1.inference_pb2 import EncodeRequest, GenerateRequest

# The fake model borrows these special tokens from SmolVLM's tokenizer.
START_OF_IMAGE = "<global-img>"
IMAGE = "<image>"
AUDIO = "<row_1_col_1>"
PART = '{{ {"image": "<global-img>", "audio": "<row_1_col_1>"}.get(part.type, part.text) }}'
TEMPLATE = "{% for part in messages[0].content %}" + PART + "{% endfor %}"
AUDIO_FIRST_TEMPLATE = (
    '{% for part in messages[0].content | sort(attribute="type") %}' + PART + "{% endfor %}"
)


class FakeImageProcessor(MediaProcessor):
    """As in Gemma 3, the placeholder is not the embed token, and the layout repeats the placeholder."""

    placeholder_token = START_OF_IMAGE
    embed_token = IMAGE
    override_names = ("num_tokens",)

    def __init__(self):
        self.settings = {}
        self.num_preprocessed = 0

    def resolve_options(self, overrides, *, low_detail, num_attachments):
        if overrides.keys() - {"num_tokens"}:
            raise ValueError("images take only num_tokens")
        return {"num_tokens": overrides.get("num_tokens", 3)}

    def layout(self, image, options):
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=options["num_tokens"],
            num_input_bytes=0,
            preprocess=lambda: self.preprocess(image),
            is_bidirectional=True,
        )
        return MediaLayout(f"[{START_OF_IMAGE}{IMAGE * item.num_tokens}]", (item,))

    def preprocess(self, image):
        self.num_preprocessed += 1
        return {
            "pixel_values": np.asarray(image.decode(), np.float32),
            "image_sizes": np.array([image.height, image.width], np.float32),
        }


class FakeAudioProcessor(AudioProcessor):
    """Makes an item of each second, whose two tokens have a comma between them."""

    placeholder_token = AUDIO
    embed_token = AUDIO
    override_names = ("sample_rate",)
    sample_rate = 8000
    max_seconds = 5

    def __init__(self):
        self.settings = {}

    def resolve_options(self, overrides, *, low_detail, num_attachments):
        if overrides.keys() - {"sample_rate"}:
            raise ValueError("audio takes only sample_rate")
        return {"sample_rate": overrides.get("sample_rate", 8000)}

    def layout(self, audio, options):
        rate = options["sample_rate"]

        def make_item(second):
            return MediaItem(
                modality="audio",
                key=f"{audio.cache_key(options)}:{second}",
                num_tokens=2,
                num_input_bytes=4 * rate,
                preprocess=lambda: {"input_values": audio.decode(rate)[second * rate : (second + 1) * rate]},
            )

        num_items = math.ceil(audio.count_samples(rate) / rate)
        return MediaLayout(f"{AUDIO},{AUDIO};" * num_items, tuple(map(make_item, range(num_items))))


class PatchedFamily:
    """A real family with some of its attributes replaced."""

    def __init__(self, family, **attributes):
        self._family = family
        vars(self).update(attributes)

    def __getattr__(self, name):
        return getattr(self._family, name)


def load_fake_model(folder, template=TEMPLATE, image_processor=None, **settings):
    processors = {"image": image_processor or FakeImageProcessor(), "audio": FakeAudioProcessor()}
    settings.setdefault("limit_mm_per_prompt", {"image": 2, "audio": 1})
    settings = Settings(str(folder), chat_template=template, **settings)
    family = PatchedFamily(open_family(settings), modalities=tuple(processors), load_processor=processors.get)
    return InProcessTokenizer(family, settings)


@pytest.fixture(scope="module")
def image_processor():
    return FakeImageProcessor()


@pytest.fixture(scope="module")
def fake_model(tiny_idefics3, image_processor):
    return load_fake_model(tiny_idefics3, image_processor=image_processor)


def image_part(color="red", size=(8, 4)):
    return ContentPart(image=Image(data=image_files.plain(color, size)))


def audio_part(seconds):
    return ContentPart(audio=Audio(data=audio_files.saved(audio_files.tone(440, seconds))))


async def process(model, *parts, mm_processor_kwargs=""):
    request = GenerateRequest(
        messages=[Message(role="user", content=parts)],
        chat=ChatOptions(mm_processor_kwargs=mm_processor_kwargs),
    )
    return await model.input_processor.process_generate(request)


def text_of(model, token_ids):
    return model.vocabulary.decode(token_ids, skip_special_tokens=False)


def span_texts(model, request):
    return [text_of(model, request.prompt.token_ids[span.start : span.end]) for span in request.prompt.spans]


async def test_a_prompt_mixes_modalities_and_each_item_has_a_span(fake_model, image_processor):
    num_preprocessed = image_processor.num_preprocessed
    typed = ContentPart(text=f"{START_OF_IMAGE}{IMAGE}{AUDIO}")
    request = await process(fake_model, typed, image_part("red"), audio_part(1.5), image_part("blue"))

    image_text = f"[{START_OF_IMAGE}{IMAGE * 3}]"
    audio_text = f"{AUDIO},{AUDIO};" * 2
    assert text_of(fake_model, request.prompt.token_ids) == typed.text + image_text + audio_text + image_text
    assert span_texts(fake_model, request) == [IMAGE * 3, f"{AUDIO},{AUDIO}", f"{AUDIO},{AUDIO}", IMAGE * 3]
    spans = request.prompt.spans
    assert [span.start for span in spans] == sorted({span.start for span in spans})
    assert [span.is_embed for span in spans] == [b"", b"\1\0\1", b"\1\0\1", b""]
    assert [span.is_bidirectional for span in spans] == [True, False, False, True]
    assert [item.modality for item in request.media] == ["image", "audio", "audio", "image"]
    assert [span.key for span in spans] == [item.key for item in request.media]
    assert len({span.key for span in spans}) == 4

    assert image_processor.num_preprocessed == num_preprocessed
    assert [len(item.preprocess()["input_values"]) for item in request.media[1:3]] == [8000, 4000]


async def test_items_follow_a_template_that_reorders_modalities(tiny_idefics3):
    model = load_fake_model(tiny_idefics3, AUDIO_FIRST_TEMPLATE)
    request = await process(model, image_part(), audio_part(1))
    assert [item.modality for item in request.media] == ["audio", "image"]
    assert span_texts(model, request) == [f"{AUDIO},{AUDIO}", IMAGE * 3]


async def test_a_template_that_drops_one_modality_is_refused(tiny_idefics3):
    model = load_fake_model(tiny_idefics3, TEMPLATE.replace(AUDIO, ""))
    with pytest.raises(InvalidRequest, match="leaves out some of their recordings"):
        await process(model, image_part(), audio_part(1))


async def test_limits_count_the_attachments_of_each_modality(fake_model):
    request = await process(fake_model, image_part(), image_part(), audio_part(3))
    assert len(request.media) == 5
    with pytest.raises(InvalidRequest, match="they have 3 pictures; --limit-mm-per-prompt allows 2"):
        await process(fake_model, image_part(), image_part(), image_part(), audio_part(1))
    with pytest.raises(InvalidRequest, match="they have 2 recordings; --limit-mm-per-prompt allows 1"):
        await process(fake_model, image_part(), audio_part(1), audio_part(1))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "cannot read this as a recording"),
        (b"RIFF" + bytes(range(256)) * 9, "cannot read this as a recording"),
        (audio_files.saved(np.zeros(0)), "the recording has no samples"),
        (
            audio_files.saved(np.zeros(6 * 16000)),
            r"the recording is longer than 5 s \(the most that this model",
        ),
    ],
    ids=["empty", "damaged", "no samples", "long"],
)
async def test_an_unusable_recording_is_refused_by_its_place(fake_model, data, problem):
    with pytest.raises(InvalidRequest, match=rf"messages\[0\]\.content\[1\]: {problem}"):
        await process(fake_model, image_part(), ContentPart(audio=Audio(data=data)))


async def test_max_audio_seconds_bounds_each_recording_and_their_sum(tiny_idefics3):
    model = load_fake_model(tiny_idefics3, max_audio_seconds=3, limit_mm_per_prompt={})
    assert len((await process(model, audio_part(2), audio_part(1))).media) == 3
    with pytest.raises(InvalidRequest, match=r"longer than 3 s \(--max-audio-seconds"):
        await process(model, audio_part(4))
    with pytest.raises(
        InvalidRequest, match=r"content\[1\]: the request's recordings last more than 3 s in all"
    ):
        await process(model, audio_part(2), audio_part(2))


async def test_a_recording_is_decoded_once_for_its_prompt_and_has_costs_by_its_length(
    fake_model, monkeypatch
):
    opened = []
    open_reader = AudioFile._open
    monkeypatch.setattr(AudioFile, "_open", lambda *arguments: opened.append(1) or open_reader(*arguments))
    short, long = [(await process(fake_model, audio_part(seconds))).media[0] for seconds in (1, 4)]
    assert len(opened) == 2
    assert 0 < short.preprocess_bytes < long.preprocess_bytes
    assert short.preprocess_seconds > 0


async def test_each_processor_gets_its_own_overrides(fake_model):
    parts = [image_part(), audio_part(1)]
    request = await process(fake_model, *parts, mm_processor_kwargs='{"num_tokens": 5, "sample_rate": 4000}')
    image_item, audio_item = request.media
    assert image_item.num_tokens == 5
    assert len(audio_item.preprocess()["input_values"]) == 4000
    with pytest.raises(InvalidRequest, match="mm_processor_kwargs: images take only num_tokens"):
        await process(fake_model, *parts, mm_processor_kwargs='{"unknown": 1}')


async def test_encode_takes_any_attachment_of_one_item(fake_model):
    item = await fake_model.input_processor.process_encode(EncodeRequest(audio=audio_part(1).audio))
    assert item.modality == "audio"
    with pytest.raises(InvalidRequest, match="audio: this model encodes it as 2 items"):
        await fake_model.input_processor.process_encode(EncodeRequest(audio=audio_part(2).audio))


def test_an_embed_token_that_users_could_type_is_a_startup_error(tiny_idefics3):
    processor = FakeImageProcessor()
    processor.embed_token = "image"
    with pytest.raises(StartupError, match="lacks the special token image"):
        load_fake_model(tiny_idefics3, image_processor=processor)


class RecordingEncoder(encoder_pb2_grpc.EncoderServiceServicer):
    """Always misses, and keeps the messages that it is sent until it has a given number."""

    def __init__(self, num_messages):
        self.num_messages = num_messages
        self.messages = []

    async def Encode(self, request_iterator, context):
        yield EncodeResponse(input_wanted=True)
        async for request in request_iterator:
            self.messages.append(request)
            if len(self.messages) == self.num_messages:
                break
        yield EncodeResponse(embeddings=TensorChunk(data=b"embeddings"))


async def test_the_encoder_is_sent_the_modality_and_each_named_tensor(fake_model, tmp_path):
    # The pixels take more than one chunk.
    request = await process(fake_model, image_part(size=(400, 300)))
    [item] = request.media
    encoder = RecordingEncoder(num_messages=4)
    server = grpc.aio.server()
    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(encoder, server)
    address = f"unix:{tmp_path}/socket"
    server.add_insecure_port(address)
    await server.start()

    async def always_healthy(replica):
        return None

    pool = ReplicaPool("encoder", [address], "", Settings(), has_requests=bool)
    pool.replicas = ReplicaSet("encoder", [address], Settings(), always_healthy)
    watching = asyncio.create_task(pool.replicas.watch())
    try:
        async with asyncio.timeout(20):
            await pool.replicas.wait(10)
            responses = [response async for response in Pipeline(pool, decoders=None).encode(item)]
    finally:
        watching.cancel()
        await server.stop(0)

    assert [response.embeddings.data for response in responses] == [b"embeddings"]
    key, *chunks = encoder.messages
    assert (key.key, key.modality) == (item.key, "image")
    headers = [(chunk.input_name, chunk.has_next_input, list(chunk.input.shape)) for chunk in chunks]
    assert headers == [("pixel_values", True, [300, 400, 3]), ("", False, []), ("image_sizes", False, [2])]
    expected_bytes = b"".join(array.tobytes() for array in item.preprocess().values())
    assert b"".join(chunk.input.data for chunk in chunks) == expected_bytes


def load_with_fixed_fingerprint(folder):
    settings = Settings(str(folder))
    return InProcessTokenizer(PatchedFamily(open_family(settings), fingerprint="a" * 40), settings)


# Disk caches outlive a release, so these two keys, which commit 256977c computed, must never change.
def test_an_image_has_the_key_that_earlier_releases_gave_it(tiny_idefics3):
    ppm = b"P6 2 2 255\n" + bytes(range(12))
    messages = [message("user", Image(data=ppm))]
    [item] = load_with_fixed_fingerprint(tiny_idefics3).chat(messages, max_tokens=1).media
    assert item.key == "6f010eff26005de32c72ba7e0142fa7ff71c407c528b4a33ba33167f7be84791"
    assert list(item.preprocess()) == ["pixel_values"]


def test_a_window_has_the_key_that_earlier_releases_gave_it(tiny_whisper):
    samples = np.arange(1600, dtype=np.float32) / 2048
    item = load_with_fixed_fingerprint(tiny_whisper).served.transcriber.clip_item(samples)
    assert item.key == "25e6c6cbfbc1ede3bd48d21fa3fb7f5313c54d2aa1f36ef59ea81cb7018e5d93"
    assert list(item.preprocess()) == ["input_features"]

"""Validates public requests, fetches their media, and turns them into `ProcessedRequest`s."""

import asyncio
import functools
import io
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from triptych.core.admission import charge_bytes, charged_bytes
from triptych.core.errors import TooLarge, invalid
from triptych.core.limits import (
    MAX_CHOICES,
    MAX_MESSAGE_PARTS,
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOKENIZE_LENGTH,
    MAX_TOOLS,
    MIN_PROMPT_TOKEN_LIMIT,
)
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams, check_sampling_entries, check_token_ids
from triptych.core.settings import Settings
from triptych.core.sizes import MIB, format_size
from triptych.models.processing import MediaItem
from triptych.tokenizer.chat.conversation import MODALITY_NOUNS, ROLES, MediaPart
from triptych.tokenizer.chat.json_schema.preparer import SchemaPreparer
from triptych.tokenizer.chat.structured_output import build_grammar, resolve_tool_choice
from triptych.tokenizer.media.audio import AudioReader
from triptych.tokenizer.media.fetcher import MediaFetcher
from triptych.tokenizer.media.images import RequestImages
from triptych.tokenizer.media.sources import MediaSource, read_source
from triptych.tokenizer.request import OutputOptions, ProcessedRequest
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.thread_pools import run_in_media_pool, run_in_text_pool
from triptych.v1 import inference_pb2
from triptych.v1.content_pb2 import ChatOptions, Image, Message
from triptych.v1.inference_pb2 import EncodeRequest, GenerateRequest, RawPrompt
from triptych.v1.tokenizer_pb2 import TokenizeRequest
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscriptionConfig

Result = TypeVar("Result")

_MAX_CACHE_SALT_LENGTH = 1024
_MAX_PARTS_ON_EVENT_LOOP = 64
"""A conversation with more messages or content parts than this is validated on a thread."""
_MAX_UPLOAD_BYTES_IN_MEMORY = 2 * MIB
_WRITE_BYTES = 4 * MIB
"""The most of an upload that is written before other calls have their turn on the event loop."""
_PREPARE_SECONDS_PER_BYTE = 1e-7
"""The estimated CPU time to prepare a request with media: between that of base64 and that of tokenizing."""
_PREPARE_COPIES = 4
"""How many times over a data URL exists while it is decoded."""
_ENCODE_AUDIO_SECONDS = 70
"""How much of a file Encode reads. It is longer than any window, so it shows whether the audio fits one."""

_SPEECH_PARAMS = ("max_tokens", "temperature", "seed", "stop", "include_stop_str_in_output", "n")
"""The sampling parameters that a speech model honors in a chat request."""
_NEUTRAL_VALUES = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "skip_special_tokens": (True,),
}
"""The values of other parameters that a speech model accepts, because they change nothing."""


class InputProcessor:
    """Refuses a request that can never run before any other service sees it, and prepares the others.

    The async methods fetch media and move the CPU work to a thread. The others block.
    """

    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._fetcher = MediaFetcher(settings)
        self._schema_preparer = SchemaPreparer()

    async def process_generate(self, request: GenerateRequest) -> ProcessedRequest:
        """Prepares a Generate request, which has either a conversation or a raw prompt."""
        return await self._schema_preparer.prepare(await self._process_prompt(request))

    async def _process_prompt(self, request: GenerateRequest) -> ProcessedRequest:
        if request.HasField("prompt"):
            self._model.require_chat()
            return await self._fetch_and_run({}, self.build_request, request)
        sources = await self._find_media(request.messages)
        if self._model.transcriber:
            _check_speech_params(request)
            sources = _last_message_sources(request, sources)
            return await self._fetch_and_run(sources, self._build_speech_request, request, sources)
        return await self._fetch_and_run(sources, self.build_request, request)

    async def process_encode(self, request: EncodeRequest) -> MediaItem:
        """Returns the item whose embeddings an Encode request asks for."""
        if request.HasField("image"):
            part = MediaPart(modality="image", param="image", source=request.image)
        elif request.HasField("audio"):
            part = MediaPart(modality="audio", param="audio", source=request.audio)
        else:
            raise invalid("media", "give an image or audio")
        self._model.check_modality(part.modality)
        sources = {part.param: part.source}
        if self._model.transcriber:
            return await self._fetch_and_run(sources, self._build_window_item, part)
        mm_processor = self._model.require_chat().prompt_builder.mm_processor
        overrides = await run_in_text_pool(
            mm_processor.parse_overrides, request.mm_processor_kwargs, span_name="validate"
        )
        [layout] = await self._fetch_and_run(sources, mm_processor.layouts, [part], overrides)
        if len(layout.items) > 1:
            problem = f"this model encodes it as {len(layout.items)} items, and Encode returns only one"
            raise invalid(part.param, problem)
        return layout.items[0]

    async def process_tokenize(self, request: TokenizeRequest) -> Sequence[int]:
        """Returns the token ids of the prompt that a Generate request with the same input would have."""
        if request.HasField("prompt") == bool(request.messages):
            raise invalid("prompt", "give either a prompt or messages")
        if not request.messages:
            return await self._fetch_and_run({}, self._tokenize_prompt, request)
        self._model.require_chat()
        sources = await self._find_media(request.messages)
        prompt, _ = await self._fetch_and_run(
            sources, self._build_chat_prompt, request.messages, request.chat, MAX_TOKENIZE_LENGTH
        )
        return prompt.token_ids

    async def receive_audio(self, requests: AsyncIterator[TranscribeRequest]) -> AudioReader:
        """Receives a Transcribe call's file and opens it.

        The whole file is spooled to disk first, since some containers keep their index at the end.
        """
        max_bytes = self._settings.max_audio_bytes
        file = tempfile.SpooledTemporaryFile(_MAX_UPLOAD_BYTES_IN_MEMORY)  # noqa: SIM115
        try:
            async for request in requests:
                if not request.HasField("audio"):
                    raise invalid("audio", "for a file, every message after the first must have it")
                # Each access to the field copies it.
                audio = memoryview(request.audio)
                if file.tell() + len(audio) > max_bytes:
                    problem = f"the file is larger than {format_size(max_bytes)} (--max-audio-bytes)"
                    raise TooLarge(f"audio: {problem}", "audio")
                charge_bytes(len(audio))
                for start in range(0, len(audio), _WRITE_BYTES):
                    file.write(audio[start : start + _WRITE_BYTES])
                    await asyncio.sleep(0)
        except BaseException:
            file.close()
            raise
        transcriber = self._model.require_transcriber()
        return await run_in_media_pool(transcriber.open_audio, file, "audio", span_name="open audio")

    def build_request(
        self, request: GenerateRequest, images: RequestImages | None = None
    ) -> ProcessedRequest:
        """Tokenizes a chat model's request, whose media has been fetched, and resolves its parameters."""
        chat = self._model.require_chat()
        builder = chat.prompt_builder
        output = _parse_output_options(request.sampling)
        self._check_request(request, output)

        is_raw = request.HasField("prompt")
        prompt_param = "prompt" if is_raw else "messages"
        media: tuple[MediaItem, ...] = ()
        if is_raw:
            prompt = self._build_raw_prompt(request.prompt)
        else:
            prompt, media = self._build_chat_prompt(
                request.messages, request.chat, MIN_PROMPT_TOKEN_LIMIT, images
            )
        builder.check_num_tokens(prompt_param, len(prompt.token_ids))

        tool_choice = resolve_tool_choice(request.chat, builder.template, self._settings)
        tool_call_rules = tool_choice.rules if tool_choice else None
        grammar = build_grammar(
            request.structured_output, tool_choice, self._model.vocabulary, self._settings.max_json_depth
        )
        if grammar.source:
            self._check_params_with_grammar(request.sampling)
        grammar_param = "tools"
        if request.structured_output.ListFields() and not (tool_call_rules and tool_call_rules.is_required):
            grammar_param = "structured_output"

        sampling = chat.sampling_defaults.complete(request.sampling, len(prompt.token_ids))
        output = replace(
            output,
            eos_strings=() if is_raw or request.sampling.ignore_eos else chat.eos_strings,
            continues_prompt=is_raw or request.chat.continue_final_message,
            tool_call_rules=tool_call_rules,
            unenforced_keywords=grammar.unenforced_keywords,
        )
        return ProcessedRequest(
            prompt=replace(prompt, cache_salt=request.cache_salt),
            sampling=replace(sampling, grammar=grammar.source),
            media=media,
            output=output,
            param_names={"messages": prompt_param, "grammar": grammar_param},
            schemas_to_rewrite=grammar.schemas_to_rewrite,
        )

    async def _fetch_and_run(
        self, sources: Mapping[str, MediaSource], function: Callable[..., Result], *args: Any
    ) -> Result:
        """Downloads the URLs among `sources`, then calls `function(*args)` in the thread pool that suits.

        If there are images, `function` gets their `RequestImages` as one more argument. It first runs on
        their headers alone, so no image is decoded for a request that it refuses.
        """
        if not sources:
            return await run_in_text_pool(function, *args, span_name="prepare")
        await self._fetcher.fetch_all(sources)
        prepare = functools.partial(
            run_in_media_pool,
            function,
            *args,
            span_name="prepare",
            seconds=charged_bytes() * _PREPARE_SECONDS_PER_BYTE,
            num_bytes=charged_bytes() * _PREPARE_COPIES,
        )
        if not any(isinstance(source, Image) for source in sources.values()):
            return await prepare()
        images = self._model.require_chat().prompt_builder.mm_processor.new_request_images()
        result = await prepare(images)
        have_layouts_changed = await images.check()
        return await prepare(images) if have_layouts_changed else result

    async def _find_media(self, messages: Sequence[Message]) -> dict[str, MediaSource]:
        """Runs `_validate_messages`, on a thread if the conversation is long."""
        is_short = (
            len(messages) <= _MAX_PARTS_ON_EVENT_LOOP
            and sum(len(message.content) for message in messages) <= _MAX_PARTS_ON_EVENT_LOOP
        )
        if is_short:
            return self._validate_messages(messages)
        return await run_in_text_pool(self._validate_messages, messages, span_name="validate")

    def _validate_messages(self, messages: Sequence[Message]) -> dict[str, MediaSource]:
        """Checks a conversation's shape before any costly work. Returns its media by path in the request."""
        if not messages:
            raise invalid("messages", "there must be at least one")
        if len(messages) > MAX_MESSAGES:
            raise invalid("messages", f"there are more than the limit of {MAX_MESSAGES}")
        if sum(len(message.content) + len(message.tool_calls) for message in messages) > MAX_MESSAGE_PARTS:
            raise invalid(
                "messages", f"they have more than the limit of {MAX_MESSAGE_PARTS} parts and tool calls"
            )
        max_parts = self._model.context_length
        num_parts = 0
        num_attachments: Counter[str] = Counter()
        sources: dict[str, MediaSource] = {}
        for message_index, message in enumerate(messages):
            path = f"messages[{message_index}]"
            if message.role not in ROLES:
                raise invalid(f"{path}.role", f"{message.role[:40]!r} is not one of {', '.join(ROLES)}")
            if not message.content and message.role not in ("assistant", "tool"):
                raise invalid(f"{path}.content", "only an assistant's or a tool's turn may have none")
            num_parts += max(len(message.content), 1) + len(message.tool_calls)
            if num_parts > max_parts:
                raise invalid("messages", f"they have more parts than the context has tokens ({max_parts})")
            for part_index, part in enumerate(message.content):
                param = f"{path}.content[{part_index}]"
                kind = part.WhichOneof("part")
                if kind is None:
                    raise invalid(param, "it has no text, picture or recording")
                if kind == "text":
                    continue
                if kind not in self._model.modalities:
                    raise invalid(param, f"this model does not take {MODALITY_NOUNS[kind]}")
                sources[param] = getattr(part, kind)
                num_attachments[kind] += 1
        for modality, count in num_attachments.items():
            limit = self._settings.media_limit(modality)
            if count > limit:
                noun = MODALITY_NOUNS[modality]
                raise invalid("messages", f"they have {count} {noun}; --limit-mm-per-prompt allows {limit}")
        return sources

    def _check_request(self, request: GenerateRequest, output: OutputOptions) -> None:
        """Makes the checks of a chat model's request that need no tokenizing."""
        if len(request.cache_salt) > _MAX_CACHE_SALT_LENGTH:
            raise invalid("cache_salt", f"it is longer than {_MAX_CACHE_SALT_LENGTH} characters")
        max_requests = self._settings.max_concurrent_requests
        if output.num_choices > max_requests:
            raise invalid(
                "n", f"each choice is a request, and --max-concurrent-requests allows {max_requests}"
            )
        check_sampling_entries(
            num_biases=len(request.sampling.logit_bias),
            num_stop_tokens=len(request.sampling.stop_token_ids),
            num_choices=output.num_choices,
        )
        if request.HasField("prompt") and (request.messages or request.chat.ListFields()):
            raise invalid("prompt", "it cannot be combined with messages or chat options")

    def _check_params_with_grammar(self, params: inference_pb2.SamplingParams) -> None:
        """Refuses the parameters that would make an output end where its grammar does not."""
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise invalid(name, "it cannot be combined with structured output or enforced tool calls")
        if not all(map(self._model.vocabulary.is_special, params.stop_token_ids)):
            raise invalid(
                "stop_token_ids", "with structured output or enforced calls, give only control tokens"
            )

    def _build_chat_prompt(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        min_limit: int,
        images: RequestImages | None = None,
    ) -> tuple[Prompt, tuple[MediaItem, ...]]:
        """Returns a conversation's prompt and items, unless its texts are far too long to be worth it."""
        if len(options.tools) > MAX_TOOLS:
            raise invalid("tools", f"there are more than the limit of {MAX_TOOLS}")
        self._check_text_length("messages", _message_texts(messages), min_limit)
        self._check_text_length(
            "tools", (tool.description + tool.parameters for tool in options.tools), min_limit
        )
        self._check_text_length("chat_template_kwargs", [options.chat_template_kwargs], min_limit)
        return self._model.require_chat().prompt_builder.build(messages, options, images)

    def _check_text_length(
        self, param: str, texts: Iterable[str], min_limit: int = MIN_PROMPT_TOKEN_LIMIT
    ) -> None:
        """Refuses texts of far too many tokens, before the memory to tokenize them is taken.

        They may have `min_limit` tokens or twice the context, since a template may shorten them.
        """
        context_length = self._model.context_length
        limit = max(2 * context_length, min_limit)
        if self._model.vocabulary.has_more_tokens("\n".join(texts), limit):
            raise invalid(
                param,
                f"the prompt has more than {limit} tokens, and the model's maximum context length is "
                f"{context_length} tokens, for the prompt and the answer together",
            )

    def _build_raw_prompt(self, raw: RawPrompt) -> Prompt:
        """Returns the prompt of a text completion, to which no chat template applies."""
        builder = self._model.require_chat().prompt_builder
        builder.check_num_tokens("prompt", len(raw.token_ids))
        builder.check_num_chars("prompt", len(raw.text))
        self._check_text_length("prompt", [raw.text])
        token_ids = self._raw_token_ids(raw)
        if not token_ids:
            raise invalid("prompt", "it has no tokens")
        return Prompt(tuple(token_ids))

    def _tokenize_prompt(self, request: TokenizeRequest) -> list[int]:
        """Tokenizes the raw prompt of a Tokenize request, which may be longer than the context."""
        if chat_fields := request.chat.ListFields():
            field, _ = chat_fields[0]
            raise invalid(field.name, "it goes with messages, not with a prompt")
        if max(len(request.prompt.text), len(request.prompt.token_ids)) > MAX_TOKENIZE_LENGTH:
            raise invalid("prompt", f"it is longer than the limit of {MAX_TOKENIZE_LENGTH} characters")
        if self._model.vocabulary.has_more_tokens(request.prompt.text, MAX_TOKENIZE_LENGTH):
            raise invalid("prompt", f"it has more than the limit of {MAX_TOKENIZE_LENGTH} tokens")
        return self._raw_token_ids(request.prompt)

    def _raw_token_ids(self, raw: RawPrompt) -> list[int]:
        """Returns the token ids that a raw prompt gives, or those of its text."""
        if raw.text and raw.token_ids:
            raise invalid("prompt", "give either a text or tokens")
        if raw.token_ids:
            check_token_ids("prompt", raw.token_ids, self._model.vocab_size)
            return list(raw.token_ids)
        add_special_tokens = raw.add_special_tokens or not raw.HasField("add_special_tokens")
        return self._model.vocabulary.encode_raw(raw.text, add_special_tokens)

    def _build_speech_request(
        self, request: GenerateRequest, sources: Mapping[str, MediaSource]
    ) -> ProcessedRequest:
        """Prepares a chat request to a speech model, whose answer is the transcript of `sources`."""
        transcriber = self._model.require_transcriber()
        params = request.sampling
        if params.HasField("max_tokens") and params.max_tokens < 1:
            raise invalid("max_tokens", f"must be at least 1, not {params.max_tokens}")
        transcription = transcriber.parse_config(TranscriptionConfig(temperature=params.temperature))
        audio_files = {param: read_source(source, param) for param, source in sources.items()}
        for param, data in audio_files.items():
            # Opening a file now refuses a bad one before the response stream starts.
            transcriber.open_audio(io.BytesIO(data), param)
        sampling = SamplingParams(
            max_tokens=params.max_tokens or sys.maxsize,
            temperature=transcription.temperature,
            seed=params.seed,
        )
        return ProcessedRequest(
            prompt=Prompt(transcriber.prompt_token_ids(transcription)),
            sampling=sampling,
            output=replace(_parse_output_options(params), strip_leading_whitespace=True),
            audio_files=audio_files,
        )

    def _build_window_item(self, part: MediaPart) -> MediaItem:
        """Returns a speech model's item for an audio file that fits one window."""
        transcriber = self._model.require_transcriber()
        reader = transcriber.open_audio(io.BytesIO(read_source(part.source, part.param)), part.param)
        return transcriber.clip_item(reader.read_seconds(_ENCODE_AUDIO_SECONDS))


def _message_texts(messages: Sequence[Message]) -> Iterator[str]:
    """Yields every text of a conversation that a chat template may put in the prompt."""
    for message in messages:
        yield message.name + message.tool_call_id + message.reasoning
        yield from (part.text for part in message.content)
        yield from (call.id + call.name + call.arguments for call in message.tool_calls)


def _parse_output_options(params: inference_pb2.SamplingParams) -> OutputOptions:
    """Validates the sampling parameters that the tokenizer applies itself."""
    num_choices = params.n if params.HasField("n") else 1
    if not 1 <= num_choices <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}, not {num_choices}")
    if len(params.stop) > MAX_STOP_STRINGS or not all(
        0 < len(stop) <= MAX_STOP_LENGTH for stop in params.stop
    ):
        raise invalid("stop", f"give at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
    return OutputOptions(
        num_choices=num_choices,
        stop_strings=tuple(params.stop),
        include_stop_str_in_output=params.include_stop_str_in_output,
        skip_special_tokens=params.skip_special_tokens or not params.HasField("skip_special_tokens"),
    )


def _check_speech_params(request: GenerateRequest) -> None:
    """Refuses the parameters of a chat request that a speech model cannot honor."""
    for field, value in (*request.sampling.ListFields(), *request.chat.ListFields()):
        if field.name not in _SPEECH_PARAMS and value not in _NEUTRAL_VALUES.get(field.name, ()):
            raise invalid(field.name, "a speech model does not take it")
    if request.structured_output.ListFields():
        raise invalid("structured_output", "a speech model does not take it")


def _last_message_sources(
    request: GenerateRequest, sources: Mapping[str, MediaSource]
) -> dict[str, MediaSource]:
    """Returns the audio of the last message, which is all that a speech model transcribes."""
    path = f"messages[{len(request.messages) - 1}]"
    last_sources = {param: source for param, source in sources.items() if param.startswith(path)}
    if not last_sources:
        raise invalid(f"{path}.content", "this model transcribes speech, so the last turn needs a recording")
    return last_sources

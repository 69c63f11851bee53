"""Fetches the media of public requests, and turns them into `ProcessedRequest`s."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from triptych.core.admission import charged_bytes
from triptych.core.errors import invalid
from triptych.core.limits import MAX_TOKENIZE_LENGTH, MIN_PROMPT_TOKEN_LIMIT
from triptych.core.prompt import Prompt
from triptych.core.sampling import check_token_ids
from triptych.core.settings import Settings
from triptych.models.processing import MediaItem
from triptych.tokenizer import speech_requests, validation
from triptych.tokenizer.chat.conversation import MediaPart, is_low_detail
from triptych.tokenizer.chat.json_schema.preparer import SchemaPreparer
from triptych.tokenizer.chat.prompt_builder import PromptBuilder
from triptych.tokenizer.chat.reasoning import resolve_reasoning, resolve_thinking_budget
from triptych.tokenizer.chat.structured_output import build_grammar, resolve_tool_choice
from triptych.tokenizer.media.audio import AudioReader
from triptych.tokenizer.media.fetcher import MediaFetcher
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.tokenizer.media.sources import MediaSource
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.thread_pools import run_in_media_pool, run_in_text_pool
from triptych.tokenizer.truncation import resolve_truncation, truncate
from triptych.v1.content_pb2 import Audio, ChatOptions, Document, Message, Video
from triptych.v1.inference_pb2 import EncodeRequest, GenerateRequest, RawPrompt
from triptych.v1.tokenizer_pb2 import TokenizeRequest
from triptych.v1.transcription_pb2 import TranscribeRequest

Result = TypeVar("Result")

_MAX_PARTS_ON_EVENT_LOOP = 64
"""A conversation with more messages or content parts than this is validated on a thread."""
_PREPARE_SECONDS_PER_BYTE = 1e-7
"""The estimated CPU time to prepare a request with media: between that of base64 and that of tokenizing."""
_PREPARE_COPIES = 4
"""How many times over a data URL exists while it is decoded."""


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
        if request.HasField("prompt") or self._model.pooling:
            self._model.require_chat()
            return await self.fetch_and_run({}, self.build_request, request)
        sources = await self._find_media(request.messages)
        if self._model.chat:
            return await self.fetch_and_run(sources, self.build_request, request)
        transcriber = self._model.require_transcriber()
        speech_requests.check_speech_params(request)
        sources = speech_requests.last_message_sources(request, sources)
        return await self.fetch_and_run(
            sources, speech_requests.build_speech_request, transcriber, request, sources
        )

    async def process_encode(self, request: EncodeRequest) -> MediaItem:
        """Returns the item whose embeddings an Encode request asks for."""
        if request.HasField("image"):
            part = MediaPart(
                "image", "image", request.image, is_low_detail=is_low_detail(request.image, "image")
            )
        elif request.HasField("audio"):
            part = MediaPart(modality="audio", param="audio", source=request.audio)
        else:
            raise invalid("media", "give an image or audio")
        self._model.check_modality(part.modality)
        if self._model.pooling:
            raise self._model.wrong_task_error()
        sources = {part.param: part.source}
        if not self._model.chat:
            transcriber = self._model.require_transcriber()
            return await self.fetch_and_run(sources, speech_requests.build_window_item, transcriber, part)
        mm_processor = self._model.chat.prompt_builder.mm_processor
        overrides = await run_in_text_pool(
            mm_processor.parse_overrides, request.mm_processor_kwargs, span_name="validate"
        )
        [layout] = await self.fetch_and_run(sources, mm_processor.layouts, [part], overrides)
        if len(layout.items) > 1:
            problem = f"this model encodes it as {len(layout.items)} items, and Encode returns only one"
            raise invalid(part.param, problem)
        return layout.items[0]

    async def process_tokenize(self, request: TokenizeRequest) -> Sequence[int]:
        """Returns the token ids of the prompt that a Generate request with the same input would have."""
        if request.HasField("prompt") == bool(request.messages):
            raise invalid("prompt", "give either a prompt or messages")
        if not request.messages:
            return await self.fetch_and_run({}, self._tokenize_prompt, request)
        builder = self._model.require_chat().prompt_builder
        sources = await self._find_media(request.messages)
        prompt, _ = await self.fetch_and_run(
            sources, self._build_chat_prompt, builder, request.messages, request.chat, MAX_TOKENIZE_LENGTH
        )
        return prompt.token_ids

    async def receive_audio(self, requests: AsyncIterator[TranscribeRequest]) -> AudioReader:
        """Receives a Transcribe call's file and opens it."""
        transcriber = self._model.require_transcriber()
        return await speech_requests.receive_audio(transcriber, requests, self._settings.max_audio_bytes)

    def build_request(
        self, request: GenerateRequest, request_media: RequestMedia | None = None
    ) -> ProcessedRequest:
        """Tokenizes a chat model's request, whose media has been fetched, and resolves its parameters."""
        chat = self._model.require_chat()
        output = validation.parse_output_options(request.sampling)
        validation.check_request(request, output, self._settings)
        is_raw = request.HasField("prompt")
        prompt_param = "prompt" if is_raw else "messages"
        prompt, media = self._build_prompt(request, request_media)
        chat.prompt_builder.check_num_tokens(prompt_param, len(prompt.token_ids))

        vocabulary = self._model.vocabulary
        tool_choice = resolve_tool_choice(
            request.chat, chat.prompt_builder.template, vocabulary, self._settings
        )
        tool_call_rules = tool_choice.rules if tool_choice else None
        model_reasoning = resolve_reasoning(chat.reasoning_format, request, prompt.token_ids, vocabulary)
        # A raw prompt's continuation is one text, though a budget limits its reasoning too.
        reasoning = None if is_raw else model_reasoning
        grammar = build_grammar(
            request.structured_output, tool_choice, reasoning, vocabulary, self._settings.max_json_depth
        )
        if grammar.source:
            validation.check_params_with_grammar(request.sampling, vocabulary)
        grammar_param = "tools"
        if request.structured_output.ListFields() and not (tool_call_rules and tool_call_rules.is_required):
            grammar_param = "structured_output"

        sampling = chat.sampling_defaults.complete(request.sampling, len(prompt.token_ids))
        tool_call_start = tool_call_rules.format.start if tool_call_rules else ""
        sampling = replace(
            sampling,
            grammar=grammar.source,
            bad_words=tuple(
                tokens
                for word in request.sampling.bad_words
                for tokens in sorted(vocabulary.encode_word(word))
            ),
            thinking_budget=resolve_thinking_budget(
                request.sampling, model_reasoning, tool_call_start, vocabulary, sampling.max_tokens
            ),
            priority=request.sampling.priority if self._settings.scheduling_policy == "priority" else 0,
        )
        output = replace(
            output,
            eos_strings=() if is_raw or request.sampling.ignore_eos else chat.eos_strings,
            continues_prompt=is_raw or request.chat.continue_final_message,
            tool_call_rules=tool_call_rules,
            reasoning_rules=reasoning,
            unenforced_keywords=grammar.unenforced_keywords,
        )
        return ProcessedRequest(
            prompt=replace(prompt, cache_salt=request.cache_salt),
            sampling=sampling,
            media=media,
            output=output,
            param_names={"messages": prompt_param, "grammar": grammar_param},
            schemas_to_rewrite=grammar.schemas_to_rewrite,
        )

    async def fetch_and_run(
        self, sources: Mapping[str, MediaSource], function: Callable[..., Result], *args: Any
    ) -> Result:
        """Downloads the URLs among `sources`, then calls `function(*args)` in the thread pool that suits.

        If there is media for a prompt, `function` gets its `RequestMedia` as one more argument. It first
        runs on the files' headers alone, so no pixels are made for a request that it refuses.
        """
        if not sources:
            return await run_in_text_pool(function, *args, span_name="prepare")
        await self._fetcher.fetch_all(sources)
        media = self._model.new_request_media()
        if not media:
            return await _prepare(function, *args)
        if media.audio:
            for param, source in sources.items():
                if isinstance(source, Audio):
                    file = await _prepare(media.audio.open, source, param)
                    await media.audio.measure(file)
        for param, source in sources.items():
            if isinstance(source, Video | Document):
                raster_file = await _prepare(media.raster_file, source, param)
                seconds, num_bytes = raster_file.open_cost()
                await run_in_media_pool(raster_file.open, seconds=seconds, num_bytes=num_bytes)
        result = await _prepare(function, *args, media)
        # An image's true size may change how many frames fit, and so which are wanted.
        while await media.check():
            result = await _prepare(function, *args, media)
        return result

    async def _find_media(self, messages: Sequence[Message]) -> dict[str, MediaSource]:
        """Runs `validate_messages`, on a thread if the conversation is long."""
        is_short = (
            len(messages) <= _MAX_PARTS_ON_EVENT_LOOP
            and sum(len(message.content) for message in messages) <= _MAX_PARTS_ON_EVENT_LOOP
        )
        if is_short:
            return validation.validate_messages(messages, self._model, self._settings)
        return await run_in_text_pool(
            validation.validate_messages, messages, self._model, self._settings, span_name="validate"
        )

    def _build_prompt(
        self, request: GenerateRequest, request_media: RequestMedia | None
    ) -> tuple[Prompt, tuple[MediaItem, ...]]:
        """Returns a request's prompt and items, truncated if it asks for that."""
        builder = self._model.require_chat().prompt_builder
        max_tokens = resolve_truncation(request.sampling, builder.context_length)
        if max_tokens:
            builder = replace(builder, allows_overflow=True)
        media: tuple[MediaItem, ...] = ()
        if request.HasField("prompt"):
            prompt = self._build_raw_prompt(builder, request.prompt)
        else:
            prompt, media = self._build_chat_prompt(
                builder, request.messages, request.chat, MIN_PROMPT_TOKEN_LIMIT, request_media
            )
        return truncate(prompt, media, max_tokens) if max_tokens else (prompt, media)

    def _build_chat_prompt(
        self,
        builder: PromptBuilder,
        messages: Sequence[Message],
        options: ChatOptions,
        min_limit: int,
        request_media: RequestMedia | None = None,
    ) -> tuple[Prompt, tuple[MediaItem, ...]]:
        """Returns a conversation's prompt and items, unless its texts are far too long to be worth it."""
        validation.check_conversation_length(self._model, messages, options, min_limit)
        return builder.build(messages, options, request_media)

    def _build_raw_prompt(self, builder: PromptBuilder, raw: RawPrompt) -> Prompt:
        """Returns the prompt of a text completion, to which no chat template applies."""
        builder.check_num_tokens("prompt", len(raw.token_ids))
        builder.check_num_chars("prompt", len(raw.text))
        validation.check_text_length(self._model, "prompt", [raw.text])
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


async def _prepare(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function(*args)` on a media thread, at the cost of reading all the request's files."""
    return await run_in_media_pool(
        function,
        *args,
        span_name="prepare",
        seconds=charged_bytes() * _PREPARE_SECONDS_PER_BYTE,
        num_bytes=charged_bytes() * _PREPARE_COPIES,
    )

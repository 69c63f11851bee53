"""The checks of a public request that need neither its media nor its tokens, and so come first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from triptych.core.errors import invalid, prompt_too_long
from triptych.core.limits import (
    MAX_BAD_WORD_LENGTH,
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_MESSAGE_PARTS,
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOOLS,
    MIN_PROMPT_TOKEN_LIMIT,
)
from triptych.core.sampling import check_sampling_entries
from triptych.core.settings import Settings
from triptych.tokenizer.chat.conversation import MODALITY_NOUNS, ROLES
from triptych.tokenizer.media.sources import MediaSource
from triptych.tokenizer.repetition import check_repetition_detection
from triptych.tokenizer.request import OutputOptions
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import ChatOptions, Message
from triptych.v1.inference_pb2 import GenerateRequest, RepetitionDetection, SamplingParams

_MAX_CACHE_SALT_LENGTH = 1024


def validate_messages(
    messages: Sequence[Message], model: ServedModel, settings: Settings
) -> dict[str, MediaSource]:
    """Checks a conversation's shape before any costly work. Returns its media by path in the request."""
    if not messages:
        raise invalid("messages", "there must be at least one")
    if len(messages) > MAX_MESSAGES:
        raise invalid("messages", f"there are more than the limit of {MAX_MESSAGES}")
    if sum(len(message.content) + len(message.tool_calls) for message in messages) > MAX_MESSAGE_PARTS:
        raise invalid(
            "messages", f"they have more than the limit of {MAX_MESSAGE_PARTS} parts and tool calls"
        )
    max_parts = model.context_length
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
                raise invalid(param, "it has no text, picture, recording, video or file")
            if kind == "text":
                continue
            if not model.takes_part(kind):
                cause = " under --language-model-only" if settings.language_model_only else ""
                raise invalid(param, f"this model does not take {MODALITY_NOUNS[kind]}{cause}")
            sources[param] = getattr(part, kind)
            num_attachments[kind] += 1
    for modality, count in num_attachments.items():
        limit = settings.media_limit(modality)
        if count > limit:
            noun = MODALITY_NOUNS[modality]
            raise invalid("messages", f"they have {count} {noun}; --limit-mm-per-prompt allows {limit}")
    return sources


def parse_output_options(params: SamplingParams) -> OutputOptions:
    """Validates the sampling parameters that the tokenizer applies itself."""
    num_choices = params.n if params.HasField("n") else 1
    if not 1 <= num_choices <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}, not {num_choices}")
    if len(params.stop) > MAX_STOP_STRINGS or not all(
        0 < len(stop) <= MAX_STOP_LENGTH for stop in params.stop
    ):
        raise invalid("stop", f"give at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
    # A copy, since a part of the request would keep all of it in memory.
    repetition_detection = RepetitionDetection()
    repetition_detection.CopyFrom(params.repetition_detection)
    check_repetition_detection(repetition_detection)
    return OutputOptions(
        repetition_detection=repetition_detection if repetition_detection.max_pattern_size else None,
        num_choices=num_choices,
        stop_strings=tuple(params.stop),
        include_stop_str_in_output=params.include_stop_str_in_output,
        skip_special_tokens=params.skip_special_tokens or not params.HasField("skip_special_tokens"),
    )


def check_cache_salt(cache_salt: str) -> None:
    if len(cache_salt) > _MAX_CACHE_SALT_LENGTH:
        raise invalid("cache_salt", f"it is longer than {_MAX_CACHE_SALT_LENGTH} characters")


def check_request(request: GenerateRequest, output: OutputOptions, settings: Settings) -> None:
    """Makes the checks of a chat model's request that need no tokenizing."""
    check_cache_salt(request.cache_salt)
    max_requests = settings.max_concurrent_requests
    if output.num_choices > max_requests:
        raise invalid("n", f"each choice is a request, and --max-concurrent-requests allows {max_requests}")
    bad_words = request.sampling.bad_words
    if len(bad_words) > MAX_BAD_WORDS or not all(0 < len(word) <= MAX_BAD_WORD_LENGTH for word in bad_words):
        problem = f"give at most {MAX_BAD_WORDS} words of 1 to {MAX_BAD_WORD_LENGTH} characters"
        raise invalid("bad_words", problem)
    check_sampling_entries(request.sampling, output.num_choices)
    if request.HasField("prompt") and (request.messages or request.chat.ListFields()):
        raise invalid("prompt", "it cannot be combined with messages or chat options")


def check_params_with_grammar(params: SamplingParams, vocabulary: Vocabulary) -> None:
    """Refuses the parameters that would make an output end where its grammar does not."""
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):
            raise invalid(name, "it cannot be combined with structured output or enforced tool calls")
    if not all(map(vocabulary.is_special, params.stop_token_ids)):
        raise invalid("stop_token_ids", "with structured output or enforced calls, give only control tokens")


def check_conversation_length(
    model: ServedModel, messages: Sequence[Message], options: ChatOptions, min_limit: int
) -> None:
    """Refuses too many tools, and applies `check_text_length` to each kind of text in a conversation."""
    if len(options.tools) > MAX_TOOLS:
        raise invalid("tools", f"there are more than the limit of {MAX_TOOLS}")
    check_text_length(model, "messages", _message_texts(messages), min_limit)
    check_text_length(
        model, "tools", (tool.description + tool.parameters for tool in options.tools), min_limit
    )
    check_text_length(model, "chat_template_kwargs", [options.chat_template_kwargs], min_limit)


def check_text_length(
    model: ServedModel, param: str, texts: Iterable[str], min_limit: int = MIN_PROMPT_TOKEN_LIMIT
) -> None:
    """Refuses texts of far too many tokens, before the memory to tokenize them is taken.

    They may have `min_limit` tokens or twice the context, since a template may shorten them.
    """
    context_length = model.context_length
    limit = max(2 * context_length, min_limit)
    if model.vocabulary.has_more_tokens("\n".join(texts), limit):
        raise prompt_too_long(param, f"more than {limit}", context_length)


def _message_texts(messages: Sequence[Message]) -> Iterator[str]:
    """Yields every text of a conversation that a chat template may put in the prompt."""
    for message in messages:
        yield message.name + message.tool_call_id + message.reasoning
        yield from (part.text for part in message.content)
        yield from (call.id + call.name + call.arguments for call in message.tool_calls)

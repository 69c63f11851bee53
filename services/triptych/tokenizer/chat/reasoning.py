"""Decides whether a request's output is parsed for reasoning, and whether its prompt has begun some."""

from collections.abc import Sequence

from triptych.core.settings import Settings
from triptych.tokenizer.chat.template import ChatTemplate
from triptych.tokenizer.parsers.reasoning import REASONING_FORMATS, ReasoningFormat, ReasoningRules
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import GenerateRequest

_GENERATION_PROMPT_TOKENS = 32
"""More tokens than a template's reasoning markers take at the end of a prompt."""


def find_reasoning_format(
    template: ChatTemplate, vocabulary: Vocabulary, settings: Settings
) -> ReasoningFormat | None:
    """Returns the format of `--reasoning-parser`, or else the template's if its markers are special tokens.

    Answers do not show special tokens, so such reasoning would otherwise run into the content unmarked.
    """
    if settings.reasoning_parser:
        return REASONING_FORMATS[settings.reasoning_parser]
    for reasoning_format in REASONING_FORMATS.values():
        token_id = vocabulary.token_id(reasoning_format.end)
        if (
            token_id is not None
            and vocabulary.is_special(token_id)
            and template.mentions(reasoning_format.end)
        ):
            return reasoning_format
    return None


def resolve_reasoning(
    reasoning_format: ReasoningFormat | None,
    request: GenerateRequest,
    prompt_token_ids: Sequence[int],
    vocabulary: Vocabulary,
) -> ReasoningRules | None:
    """Returns the rules of a request's reasoning, or None if its prompt leaves no room for any."""
    if not reasoning_format or not request.messages:
        return None
    ending = vocabulary.decode(prompt_token_ids[-_GENERATION_PROMPT_TOKENS:], skip_special_tokens=False)
    ending = ending.rstrip()
    if ending.endswith((reasoning_format.start + reasoning_format.label).rstrip()):
        return ReasoningRules(reasoning_format, is_open=True)
    if request.chat.continue_final_message:
        text = "".join(part.text for part in request.messages[-1].content).lstrip()
        is_open = text.startswith(reasoning_format.start) and reasoning_format.end not in text
        return ReasoningRules(reasoning_format, is_open=True) if is_open else None
    # A template turns thinking off by writing an empty block of it.
    return None if ending.endswith(reasoning_format.end) else ReasoningRules(reasoning_format)

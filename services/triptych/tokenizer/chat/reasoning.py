"""Finds a model's reasoning format, and decides where a request's reasoning begins and must end."""

from collections.abc import Sequence

from triptych.core.errors import invalid
from triptych.core.sampling import ThinkingBudget
from triptych.core.settings import Settings
from triptych.tokenizer.chat.template import ChatTemplate
from triptych.tokenizer.parsers.reasoning import REASONING_FORMATS, ReasoningFormat, ReasoningRules
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams

_GENERATION_PROMPT_TOKENS = 32
"""More tokens than a template's reasoning markers take at the end of a prompt."""


def find_reasoning_format(template: ChatTemplate, settings: Settings) -> ReasoningFormat | None:
    """Returns the format of `--reasoning-parser`, or else the one whose markers the template has."""
    if settings.reasoning_parser:
        return REASONING_FORMATS.get(settings.reasoning_parser)
    formats = REASONING_FORMATS.values()
    return next(
        (each for each in formats if template.mentions(each.start) or template.mentions(each.end)), None
    )


def resolve_reasoning(
    reasoning_format: ReasoningFormat | None,
    request: GenerateRequest,
    prompt_token_ids: Sequence[int],
    vocabulary: Vocabulary,
) -> ReasoningRules | None:
    """Returns the rules of a request's reasoning, or None if its prompt leaves no room for any."""
    if not reasoning_format:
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


def resolve_thinking_budget(
    requested: SamplingParams,
    reasoning: ReasoningRules | None,
    tool_call_start: str,
    vocabulary: Vocabulary,
    max_tokens: int,
) -> ThinkingBudget | None:
    """Returns the budget for the decoder to enforce, or None if the reasoning could not exceed it."""
    param = "thinking_token_budget"
    budget = requested.thinking_token_budget if requested.HasField("thinking_token_budget") else -1
    if budget < -1:
        raise invalid(param, f"must be 0 or more, or -1 for no limit, not {budget}")
    if not reasoning or budget == -1 or budget >= max_tokens:
        return None
    markers = reasoning.format
    start_token_id = vocabulary.token_id(markers.start)
    end_token_id = vocabulary.token_id(markers.end)
    if start_token_id is None or end_token_id is None:
        raise invalid(param, f"it cannot be enforced, since {markers.end} is not one token for this model")
    if not reasoning.is_open:
        # Half a label would be taken for reasoning.
        budget = max(budget, 1 + vocabulary.count_tokens(markers.label))
    return ThinkingBudget(
        max_tokens=budget,
        end_token_id=end_token_id,
        start_token_id=None if reasoning.is_open else start_token_id,
        tool_call_token_id=vocabulary.token_id(tool_call_start),
    )

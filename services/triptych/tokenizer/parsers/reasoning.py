"""Splits the reasoning with which a model begins its answer from the rest, as the text arrives."""

from dataclasses import dataclass
from typing import Literal

from triptych.tokenizer.parsers.markers import split_at_marker


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    start: str
    end: str
    label: str = ""
    """Text that follows `start` and is no part of the reasoning."""


_THINK_TAGS = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "qwen3": _THINK_TAGS,
    "deepseek_r1": _THINK_TAGS,
    "deepseek_v3": _THINK_TAGS,
    "glm45": _THINK_TAGS,
    "glm47": _THINK_TAGS,
    "kimi_k2": _THINK_TAGS,
    "mimo": _THINK_TAGS,
    "minimax_m2": _THINK_TAGS,
    "nemotron_v3": _THINK_TAGS,
    "olmo3": _THINK_TAGS,
    "step3": _THINK_TAGS,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}
"""The format of each value of `--reasoning-parser` but "none"."""


@dataclass(frozen=True)
class ReasoningRules:
    """The form that reasoning takes in one request's output."""

    format: ReasoningFormat
    is_open: bool = False
    """Whether the prompt has begun the reasoning, so that the output holds only its end marker."""


class ReasoningParser:
    """Splits one choice's text into reasoning and content, without the white space around the markers.

    A `tool_call_start` marker also ends the reasoning, since models sometimes call a tool without closing it.
    """

    def __init__(self, rules: ReasoningRules, tool_call_start: str | None = None) -> None:
        self._format = rules.format
        self._end_markers = [rules.format.end, tool_call_start] if tool_call_start else [rules.format.end]
        self._state: Literal["start", "label", "reasoning", "after_end", "content"]
        self._state = "reasoning" if rules.is_open else "start"
        self._buffer = ""
        self._has_reasoning_text = False

    @property
    def is_reasoning(self) -> bool:
        """Whether the text so far ends between the markers."""
        return self._state in ("label", "reasoning")

    def push(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Adds text, and returns the reasoning and the content that no later text can change."""
        self._buffer += text
        reasoning = ""
        if self._state == "start":
            self._parse_start(is_last)
        if self._state == "label":
            self._parse_label(is_last)
        if self._state == "reasoning":
            reasoning = self._parse_reasoning(is_last)
        if self._state == "after_end":
            self._buffer = self._buffer.lstrip()
            if self._buffer:
                self._state = "content"
        if self._state != "content":
            return reasoning, ""
        content = self._buffer
        self._buffer = ""
        return reasoning, content

    def _parse_start(self, is_last: bool) -> None:
        """Decides whether the output begins with reasoning. Anywhere later, a start marker is content."""
        text = self._buffer.lstrip()
        if text.startswith(self._format.start):
            self._buffer = text.removeprefix(self._format.start)
            self._state = "label"
        elif is_last or not self._format.start.startswith(text):
            self._state = "content"

    def _parse_label(self, is_last: bool) -> None:
        label = self._format.label
        if self._buffer.startswith(label) or not label.startswith(self._buffer):
            self._buffer = self._buffer.removeprefix(label)
            self._state = "reasoning"
        elif is_last:
            self._buffer = ""

    def _parse_reasoning(self, is_last: bool) -> str:
        """Consumes and returns reasoning, up to an end marker or to what may be the beginning of one."""
        if not self._has_reasoning_text:
            self._buffer = self._buffer.lstrip()
        before, marker, after = split_at_marker(self._buffer, self._end_markers)
        if marker:
            self._buffer = after if marker == self._format.end else marker + after
            self._state = "after_end"
            return before.rstrip()
        reasoning = (self._buffer if is_last else before).rstrip()
        self._buffer = self._buffer[len(reasoning) :]
        self._has_reasoning_text |= bool(reasoning)
        return reasoning

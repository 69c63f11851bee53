"""Holds a request's output to a grammar, with llguidance."""

import asyncio
import hashlib
import json
import re
import secrets
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from triptych.core.errors import invalid
from triptych.decoder.execution.grammar_trial import trial_problem
from triptych.models.family import Family

_COMPILING_THREADS = 2
_REMEMBERED_TRIALS = 1024
_LIMITS = LLParserLimits(verbose_errors=False)
_DEAD_END = "NoExtension"


class Grammar:
    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self._own_end = vocabulary.eos_token
        # The first mask is the costly one, and shows a grammar that nothing fits.
        self._mask: bytes | None = self._next_mask()

    def constrain(self, logits: NDArray[np.float32], stop_tokens: NDArray[np.int64]) -> None:
        """Bans what may not come next. The request's stop tokens may come once the output is complete."""
        bits = np.frombuffer(self._mask or self._next_mask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        allowed[self._own_end] = 0
        if self._matcher.is_accepting():
            allowed[stop_tokens] = 1
        np.putmask(logits, allowed == 0, -np.inf)

    def advance(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # Numbered lines quote our own grammar, which the caller never saw.
            problem = re.split(r"\n\s*(?:\d+ \||<)", self._matcher.get_error())[0]
            problem = "no text fits it" if problem.startswith(_DEAD_END) else " ".join(problem.split())
            raise invalid("grammar", f"it cannot be enforced: {re.sub(r'^at [0-9()]+: ', '', problem)}")
        return mask


class GrammarCompiler:
    """Compiles on threads of its own and without the GIL, so the engine goes on meanwhile."""

    def __init__(self, family: Family) -> None:
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._passed: deque[bytes] = deque(maxlen=_REMEMBERED_TRIALS)
        self._vocabulary: LLTokenizer | None = None
        self._problem = "a speech model takes none"
        if family.media != "audio":
            # Now, not at the first use: this does hold the GIL, for half a second or more.
            try:
                description = _with_controls_renamed(
                    (family.checkpoint.folder / "tokenizer.json").read_bytes()
                )
                ends = family.checkpoint.generation_config.get("eos_token_id") or None
                end = ends[0] if isinstance(ends, list) else ends
                self._vocabulary = LLTokenizer(description, n_vocab=family.vocab_size, eos_token=end)
            except (OSError, ValueError, KeyError) as error:
                self._problem = f"the checkpoint has no usable tokenizer.json ({type(error).__name__})"

    async def compile(self, source: str) -> Grammar:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._compile, source)

    def _compile(self, source: str) -> Grammar:
        if not self._vocabulary:
            raise invalid("grammar", f"it cannot be enforced: {self._problem}")
        digest = hashlib.sha256(source.encode()).digest()
        if digest not in self._passed.copy():
            if problem := trial_problem(source):
                raise invalid("grammar", f"it cannot be enforced: {problem}")
            self._passed.append(digest)
        return Grammar(self._vocabulary, source)


def _with_controls_renamed(tokenizer_json: bytes) -> str:
    """Or a grammar's text that spells one would be forced as that token, which no text matches."""
    description, secret = json.loads(tokenizer_json), secrets.token_hex(8)
    vocab = description["model"]["vocab"]
    for token in description["added_tokens"]:
        name = token["content"]
        if isinstance(vocab, dict) and (token["special"] or re.fullmatch("<.*>", name)):
            token["content"] = f"<{secret}{token['id']}>"
            if name in vocab:
                vocab[token["content"]] = vocab.pop(name)
    return json.dumps(description)

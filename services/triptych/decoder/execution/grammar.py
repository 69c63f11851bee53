"""Compiles a request's grammar with llguidance, and tells which tokens it allows at each position."""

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
from triptych.decoder.execution.grammar_precheck import find_compile_problem
from triptych.models.family import Family

_NUM_COMPILER_THREADS = 2
_MAX_REMEMBERED_GRAMMARS = 1024
_PARSER_LIMITS = LLParserLimits(verbose_errors=False)
_DEAD_END_ERROR = "NoExtension"


class Grammar:
    """A compiled grammar, and one request's position in it."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=_PARSER_LIMITS)
        self._matcher_eos_token_id = tokenizer.eos_token
        # The first bitmask is the costly one, and also reveals a grammar that no text matches.
        self._bitmask: bytes | None = self._compute_bitmask()

    def banned_tokens(self, vocab_size: int, stop_token_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns a mask of the tokens that may not come next. Stop tokens may, once the text is complete."""
        bitmask = np.frombuffer(self._bitmask or self._compute_bitmask(), np.uint8)
        is_allowed = np.unpackbits(bitmask, count=vocab_size, bitorder="little")
        is_allowed[self._matcher_eos_token_id] = 0
        if self._matcher.is_accepting():
            is_allowed[stop_token_ids] = 1
        is_banned: NDArray[np.bool_] = is_allowed == 0
        return is_banned

    def advance(self, token_id: int) -> None:
        """Moves on by one output token."""
        self._bitmask = None
        self._matcher.consume_token(token_id)

    def _compute_bitmask(self) -> bytes:
        bitmask = self._matcher.compute_bitmask()
        if not self._matcher.is_error():
            return bitmask
        # The message's numbered lines quote the generated grammar, which the caller never saw.
        problem = re.split(r"\n\s*(?:\d+ \||<)", self._matcher.get_error())[0]
        if problem.startswith(_DEAD_END_ERROR):
            problem = "no text fits it"
        problem = re.sub(r"^at [0-9()]+: ", "", " ".join(problem.split()))
        raise invalid("grammar", f"it cannot be enforced: {problem}")


class GrammarCompiler:
    """Compiles grammars on its own threads and without the GIL, so the engine keeps running."""

    def __init__(self, family: Family) -> None:
        self._executor = ThreadPoolExecutor(_NUM_COMPILER_THREADS, "grammar")
        self._prechecked_digests: deque[bytes] = deque(maxlen=_MAX_REMEMBERED_GRAMMARS)
        self._tokenizer: LLTokenizer | None = None
        self._unavailable_reason = "a speech model takes none"
        if list(family.modalities) == ["audio"]:
            return
        # Loaded now and not at first use, since this does hold the GIL, for half a second or more.
        try:
            self._tokenizer = _load_tokenizer(family)
        except (OSError, ValueError, KeyError) as error:
            self._unavailable_reason = f"the checkpoint has no usable tokenizer.json ({type(error).__name__})"

    async def compile(self, source: str) -> Grammar:
        """Compiles an llguidance grammar. Raises InvalidRequest if it cannot be enforced."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._compile, source)

    def _compile(self, source: str) -> Grammar:
        if not self._tokenizer:
            raise invalid("grammar", f"it cannot be enforced: {self._unavailable_reason}")
        digest = hashlib.sha256(source.encode()).digest()
        # A copy, since the other thread may append meanwhile.
        if digest not in self._prechecked_digests.copy():
            if problem := find_compile_problem(source):
                raise invalid("grammar", f"it cannot be enforced: {problem}")
            self._prechecked_digests.append(digest)
        return Grammar(self._tokenizer, source)


def _load_tokenizer(family: Family) -> LLTokenizer:
    tokenizer_json = _rename_special_tokens((family.checkpoint.folder / "tokenizer.json").read_bytes())
    eos_token_id = family.checkpoint.generation_config.get("eos_token_id") or None
    if isinstance(eos_token_id, list):
        eos_token_id = eos_token_id[0]
    return LLTokenizer(tokenizer_json, n_vocab=family.vocab_size, eos_token=eos_token_id)


def _rename_special_tokens(tokenizer_json: bytes) -> str:
    """Gives the special tokens random names.

    Otherwise a grammar whose text spells one would force that token, which the grammar then rejects.
    """
    tokenizer = json.loads(tokenizer_json)
    vocab = tokenizer["model"]["vocab"]
    random_prefix = secrets.token_hex(8)
    for token in tokenizer["added_tokens"]:
        name = token["content"]
        if isinstance(vocab, dict) and (token["special"] or re.fullmatch("<.*>", name)):
            token["content"] = f"<{random_prefix}{token['id']}>"
            if name in vocab:
                vocab[token["content"]] = vocab.pop(name)
    return json.dumps(tokenizer)

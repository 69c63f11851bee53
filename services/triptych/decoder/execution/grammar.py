"""Compiles a request's grammar with llguidance, and tells which tokens it allows at each position."""

import json
import re
import secrets

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from triptych.core.errors import invalid
from triptych.core.limited_process import NUM_QUICK_SLOTS, LimitedProcessPool, LimitExceeded
from triptych.core.work_queue import WorkQueue
from triptych.models.family import Family

_PRECHECK_MODULE = f"{__package__}.grammar_precheck"
_MAX_CPU_SECONDS = 5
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
    """Compiles grammars on its own threads and without the GIL, so the engine keeps running.

    Those whose precheck was slow have a thread apart, so they delay only each other.
    """

    def __init__(self, family: Family) -> None:
        self._precheck_pool = LimitedProcessPool(_PRECHECK_MODULE, _MAX_CPU_SECONDS)
        self._quick_queue = WorkQueue(NUM_QUICK_SLOTS, "quick-grammar")
        self._slow_queue = WorkQueue(1, "slow-grammar")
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
        if not self._tokenizer:
            raise invalid("grammar", f"it cannot be enforced: {self._unavailable_reason}")
        try:
            precheck = await self._precheck_pool.run(source.encode())
        except LimitExceeded as error:
            raise invalid("grammar", f"it cannot be enforced: it {error} to compile") from None
        queue = self._slow_queue if precheck.is_slow else self._quick_queue
        async with queue.slot(source):
            return await queue.run_in_thread(Grammar, self._tokenizer, source)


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

"""The subprocess that compiles a grammar within resource limits, before the decoder does.

Some schemas overflow the compiler's stack, which ends its process, and some patterns take it minutes or
gigabytes. A grammar that passes here is safe to compile in the decoder.
"""

import re

from llguidance import LLMatcher, LLTokenizer

from triptych.core.limited_process import serve_once


def _compile(source: bytes) -> bytes:
    # A vocabulary of bytes loads at once, but lacks the model's own tokens.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", source.decode())
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    return b""


if __name__ == "__main__":
    serve_once(_compile)

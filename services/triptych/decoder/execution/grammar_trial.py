"""Compiles a grammar in a process of its own first.

Some schemas overflow the compiler's stack, which ends its process, and some patterns take it minutes or
gigabytes. A grammar that passes here, on a quarter of the usual stack, is safe to compile in the decoder.
"""

import re
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

SECONDS = 5
_MEMORY_BYTES, _STACK_BYTES = 2 << 30, 2 << 20


def trial_problem(source: str) -> str | None:
    command = [sys.executable, "-P", __file__]
    status = subprocess.run(command, input=source.encode(), capture_output=True, check=False).returncode
    if status > 0:
        raise RuntimeError("the grammar's trial could not run")
    if status == -signal.SIGKILL:
        return f"it takes more than {SECONDS} s to compile"
    return "it is too large or too deeply nested to compile" if status else None


def _compile() -> None:
    # A vocabulary of bytes loads at once, but lacks the model's own tokens.
    source = re.sub(r"<\[\d+\]>", "<[256]>", sys.stdin.buffer.read().decode())
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()


if __name__ == "__main__":
    limits = {resource.RLIMIT_CPU: SECONDS, resource.RLIMIT_AS: _MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()

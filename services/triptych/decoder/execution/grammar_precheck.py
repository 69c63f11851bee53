"""Compiles a grammar in a subprocess with resource limits, before the decoder does.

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

_MAX_CPU_SECONDS = 5
_MAX_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20


def find_compile_problem(source: str) -> str | None:
    """Returns why a grammar is unsafe to compile, or None if it is safe."""
    command = [sys.executable, "-P", __file__]
    status = subprocess.run(command, input=source.encode(), capture_output=True, check=False).returncode
    if status > 0:
        raise RuntimeError("the grammar's trial could not run")
    if status == -signal.SIGKILL:
        return f"it takes more than {_MAX_CPU_SECONDS} s to compile"
    return "it is too large or too deeply nested to compile" if status else None


def _compile() -> None:
    """Compiles the grammar on standard input, in the subprocess."""
    # A vocabulary of bytes loads at once, but lacks the model's own tokens.
    source = re.sub(r"<\[\d+\]>", "<[256]>", sys.stdin.buffer.read().decode())
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()


if __name__ == "__main__":
    limits = {
        resource.RLIMIT_CPU: _MAX_CPU_SECONDS,
        resource.RLIMIT_AS: _MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()

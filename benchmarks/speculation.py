"""Compares a server that has n-gram speculation with one that has not, for one user.

PYTHONPATH=tests python benchmarks/speculation.py [--model MODEL] [--flags "FLAGS"]

`rewrite` asks for small edits of given texts. The default model copies most of each, with other changes than
those asked for; see --show. `invent` samples stories, in which guesses are nearly all wrong.
The servers take turns, and each request counts with its shortest time, from sending it to its whole answer.
The first round fills the prefix cache. It exits with 1 if any text differs.
"""

import argparse
import difflib
import shlex
import sys
import time
from dataclasses import dataclass

from support.models import SMOLLM
from support.processes import Serve

_NGRAM = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 5}'

_NOTICE = """\
The town libary will be closed from Monday to Thursday next week while the heating system is replaced. \
Books that are due during that time may be returned on Friday without a fine. The reading group, which \
usualy meets on Tuesday evening, will move to the community hall across the street. Members who have \
reserved a book will recieve a message when it is ready to be collected. We are sorry for the trouble, and \
we look forward to welcoming you back to a much warmer building."""
_REPORT = """\
Anna joined the company in March as a junior engineer. In her first month she rewrote the script that builds \
the weekly sales report, which now runs in four minutes instead of an hour. Anna then moved to the payments \
team, where she found the cause of a rare error in the handling of refunds. Her colleagues say that she asks \
good questions and writes clear notes. Next year Anna would like to lead a small project of her own."""
_CODE = """\
def summarize(orders):
    total = 0
    largest = None
    by_customer = {}
    for order in orders:
        amount = order["price"] * order["quantity"]
        total += amount
        if largest is None or amount > largest:
            largest = amount
        name = order["customer"]
        by_customer[name] = by_customer.get(name, 0) + amount
    return {"total": total, "largest": largest, "by_customer": by_customer}"""


@dataclass(frozen=True)
class Task:
    instruction: str
    given_text: str = ""
    temperature: float = 0
    max_tokens: int = 160


WORKLOADS = {
    "rewrite": [
        Task("Correct the spelling mistakes in this text, and change nothing else.", _NOTICE),
        Task("Repeat this text, with the name Maria in place of Anna.", _REPORT),
        Task("Rename this function to summarize_orders. Reply with only the code.", _CODE),
    ],
    "invent": [
        Task("Write a long story about a lighthouse.", temperature=1, max_tokens=100),
        Task("Write a long story about a lost dog.", temperature=1, max_tokens=100),
    ],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--flags", default="", help="further flags for both servers")
    parser.add_argument("--speculative-config", default=_NGRAM)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--show", action="store_true", help="print the answers")
    return parser.parse_args()


def ask(server: Serve, task: Task) -> tuple[float, str, int]:
    """Returns the seconds that an answer took, its text and its number of tokens."""
    start = time.perf_counter()
    completion = server.openai.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": f"{task.instruction}\n\n{task.given_text}".strip()}],
        temperature=task.temperature,
        max_tokens=task.max_tokens,
        seed=0,
    )
    seconds = time.perf_counter() - start
    return seconds, completion.choices[0].message.content, completion.usage.completion_tokens


def draft_counts(server: Serve) -> list[float]:
    """Returns the numbers of accepted and of verified draft tokens so far."""
    return [
        server.metric_total(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft")
    ]


def share_reproduced(given_text: str, answer: str) -> float:
    """Returns the share of a text's words that an answer has too, in order."""
    words = given_text.split()
    matcher = difflib.SequenceMatcher(None, words, answer.split(), autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks()) / len(words)


def compare(name: str, plain: Serve, speculating: Serve, arguments: argparse.Namespace) -> bool:
    """Prints a workload's figures. Returns whether both servers always gave the same text."""
    counts_before = draft_counts(speculating)
    plain_seconds = 0.0
    speculating_seconds = 0.0
    num_tokens = 0
    is_equal = True
    shares = []
    for task in WORKLOADS[name]:
        rounds = [(ask(plain, task), ask(speculating, task)) for _ in range(arguments.rounds)]
        plain_runs, speculating_runs = zip(*rounds, strict=True)
        seconds, answer, num_answer_tokens = min(plain_runs)
        plain_seconds += seconds
        speculating_seconds += min(speculating_runs)[0]
        num_tokens += num_answer_tokens
        is_equal &= all(text == answer for _, text, _ in plain_runs + speculating_runs)
        if task.given_text:
            shares.append(f"{share_reproduced(task.given_text, answer):.0%}")
        if arguments.show:
            print(f"> {task.instruction}\n{answer}\n")

    counts = zip(draft_counts(speculating), counts_before, strict=True)
    num_accepted, num_drafted = ((after - before) / arguments.rounds for after, before in counts)
    speedup = plain_seconds / speculating_seconds
    plain_rate = num_tokens / plain_seconds
    print(f"{name}: {speedup:.2f} times, texts {'equal' if is_equal else 'DIFFER'}")
    print(f"  {plain_rate * speedup:.1f} tokens a second, against {plain_rate:.1f}")
    print(f"  {num_tokens} tokens; {num_accepted:.0f} of {num_drafted:.0f} draft tokens accepted", flush=True)
    if shares:
        print(f"  the answers reproduce {', '.join(shares)} of the given words", flush=True)
    return is_equal


def main() -> None:
    arguments = parse_arguments()
    flags = [arguments.model, "--served-model-name=model", *shlex.split(arguments.flags)]
    with (
        Serve(*flags) as plain,
        Serve(*flags, "--speculative-config", arguments.speculative_config) as speculating,
    ):
        are_equal = [compare(name, plain, speculating, arguments) for name in WORKLOADS]
    sys.exit(not all(are_equal))


if __name__ == "__main__":
    main()

"""Sends the most costly input that each limit allows, and measures what other users then see.

PYTHONPATH=tests python benchmarks/isolation.py [ROW ...]

It prints a line for each row of tests/support/costly_inputs.py, and exits with 1 if any misses a target.
"""

import argparse
import shlex
import sys
from collections import Counter
from fnmatch import fnmatch

from support import isolation
from support.costly_inputs import ROWS
from support.models import SMOLVLM, WHISPER
from triptych.core.sizes import MIB, format_size

_ONE_CROP = """--mm-processor-kwargs '{"size": {"longest_edge": 512}}'"""
_SERVICES = ("gateway", "tokenizer", "encoder", "decoder")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a row's name, or a pattern such as 'grpc-*'")
    parser.add_argument("--list", action="store_true", help="only list the rows")
    parser.add_argument("--vision-model", default=SMOLVLM)
    parser.add_argument("--speech-model", default=WHISPER)
    parser.add_argument("--flags", help="flags for `triptych serve`; by default, one crop for SmolVLM")
    parser.add_argument("--hang-up-seconds", type=float, default=4)
    parser.add_argument(
        "--discount-other-load",
        action="store_true",
        help="on a busy machine, count a wait only as far as the server used the CPU during it",
    )
    arguments = parser.parse_args()
    for pattern in arguments.rows:
        if not any(fnmatch(row.name, pattern) for row in ROWS):
            parser.error(f"no row is named {pattern}; see --list")
    if arguments.flags is None:
        arguments.flags = _ONE_CROP if arguments.vision_model == SMOLVLM else ""
    return arguments


def run_rows(harness: isolation.Harness, rows: list) -> int:
    """Prints each row's figures, then each process's peak. Returns the number of rows that miss a target."""
    print(f"A small picture alone takes {harness.picture_alone_seconds:.2f} s.")
    targets = (isolation.MAX_HEALTH_SECONDS, harness.max_picture_seconds, isolation.MAX_STOP_SECONDS)
    print_line("seconds, and peak MiB", ("health", "picture", "stop", *_SERVICES))
    print_line("target", [f"{seconds:.2f}" for seconds in targets])
    num_missed = 0
    peak_bytes = Counter()
    for row in rows:
        result = harness.measure(row)
        peak_bytes |= Counter(result.peak_bytes)
        times = (result.health_seconds, result.picture_seconds, result.stop_seconds)
        peaks = [
            max(num_bytes for (_, name), num_bytes in result.peak_bytes.items() if name == service) // MIB
            for service in _SERVICES
        ]
        print_line(row.name, [f"{seconds:.2f}" for seconds in times] + peaks)
        misses = harness.misses(row, result)
        num_missed += bool(misses)
        for miss in misses:
            print(f"  MISS: {miss}")
    for (model, service), num_bytes in peak_bytes.items():
        planned = format_size(harness.planned_bytes[model, service])
        print(f"{service} {model}".strip() + f": peak {format_size(num_bytes)}, planned {planned}")
    return num_missed


def print_line(name: str, cells) -> None:
    print(f"{name:28}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def main() -> None:
    arguments = parse_arguments()
    patterns = arguments.rows or ["*"]
    rows = [row for row in ROWS if any(fnmatch(row.name, pattern) for pattern in patterns)]
    if arguments.list:
        for row in rows:
            print(f"{row.name:28}{row.endpoint}")
        return
    with isolation.serving(
        arguments.vision_model,
        arguments.speech_model,
        shlex.split(arguments.flags),
        hang_up_seconds=arguments.hang_up_seconds,
        discounts_other_load=arguments.discount_other_load,
    ) as (_, harness):
        num_missed = run_rows(harness, rows)
    print(f"{num_missed} of {len(rows)} rows missed a target.")
    sys.exit(bool(num_missed))


if __name__ == "__main__":
    main()

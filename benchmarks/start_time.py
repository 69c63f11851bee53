"""Times warm starts of a server, from its command to its Ready line, and reports what each process took.

python benchmarks/start_time.py --runs 5 -- triptych serve HuggingFaceTB/SmolVLM-256M-Instruct

One more start comes first and is not counted: it compiles the kernels and fills the page cache. Resident
memory includes mapped files, such as libraries, which the processes share. Anonymous memory does not.
"""

import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import click
import psutil

SERVICES = ("gateway", "tokenizer", "encoder", "decoder")


@dataclass(frozen=True)
class Usage:
    """What one process has used by the time of the Ready line. Memory is in MB."""

    user_seconds: float
    system_seconds: float
    resident: float
    anonymous: float
    peak: float


def measure(process: psutil.Process) -> Usage:
    times = process.cpu_times()
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    megabytes = [int(status[field].split()[0]) * 1024 / 1e6 for field in ("VmRSS", "RssAnon", "VmHWM")]
    return Usage(times.user, times.system, *megabytes)


def name_of(process: psutil.Process) -> str:
    return next((argument for argument in process.cmdline() if argument in SERVICES), "other")


def start(command: tuple[str, ...], verbose: bool) -> tuple[float, list[tuple[str, Usage]]]:
    """Starts and stops the server. Returns the seconds to its Ready line, and each process's usage."""
    start_time = time.perf_counter()
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        assert server.stdout
        try:
            for line in server.stdout:
                seconds = time.perf_counter() - start_time
                lines.append(f"{seconds:6.2f} {line}")
                if line.startswith("Ready:"):
                    break
            else:
                sys.exit(f"the server did not start:\n{''.join(lines)}")
            launcher = psutil.Process(server.pid)
            usages = [(name_of(child), measure(child)) for child in launcher.children(recursive=True)]
            usages.append(("launcher", measure(launcher)))
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    if verbose:
        print("".join(lines))
    return seconds, usages


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(min=1), default=5, help="The number of starts to time.")
@click.option("--first-start/--no-first-start", default=True, help="Whether to begin with an untimed start.")
@click.option("--verbose", is_flag=True, help="Print each start's log, with the seconds to each line.")
@click.argument("command", nargs=-1, required=True)
def main(runs: int, first_start: bool, verbose: bool, command: tuple[str, ...]) -> None:
    if first_start:
        start(command, verbose=False)
    durations = []
    usages_by_name = defaultdict(list)
    for _ in range(runs):
        seconds, usages = start(command, verbose)
        durations.append(seconds)
        for name, usage in usages:
            usages_by_name[name].append(usage)

    each = " ".join(f"{seconds:.2f}" for seconds in durations)
    print(f"Start to ready: {statistics.median(durations):.2f} s, the median of {each}")
    print(f"{'':10}{'user s':>13}{'system s':>13}{'resident MB':>13}{'anonymous MB':>13}{'peak MB':>13}")
    for name, samples in usages_by_name.items():
        columns = zip(*(vars(usage).values() for usage in samples), strict=True)
        user, system, *memory = map(statistics.median, columns)
        print(f"{name:10}{user:13.2f}{system:13.2f}" + "".join(f"{value:13.0f}" for value in memory))


if __name__ == "__main__":
    main()

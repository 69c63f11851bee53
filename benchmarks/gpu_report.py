"""Runs the GPU tests and the decoding benchmark within ten minutes, and writes their output to one report.

Run it as `make test-gpu`. Its arguments are the report's path, and then any further ones for pytest.
"""

import importlib.util
import os
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import torch

PACKAGES = ("torch", "triton", "transformers", "flash-attn", "flash_attn")
TEST_SECONDS = 420
BENCHMARK_SECONDS = 150
MAX_WORKERS = 8


def run_section(title, arguments, seconds, report):
    """Runs Python with these arguments, adds its output to the report, and returns whether it succeeded."""
    print(f"{title}, for at most {seconds} s", flush=True)
    start = time.monotonic()
    # `timeout` ends the whole process group, servers and workers too. On SIGINT pytest prints its summary.
    command = ["timeout", "--signal=INT", "--kill-after=10", str(seconds), sys.executable, "-u", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    outcome = {0: "passed", 124: "ran out of time"}.get(result.returncode, "failed")
    section = f"\n## {title}: {outcome}, in {time.monotonic() - start:.0f} s\n\n```\n{result.stdout}```\n"
    print(section)
    with report.open("a") as file:
        file.write(section)
    return result.returncode == 0


def main(report, pytest_flags):
    versions = sorted(f"{each.name} {each.version}" for each in distributions() if each.name in PACKAGES)
    report.write_text(
        f"# {torch.cuda.get_device_name()}\n\n{', '.join(versions)}, CUDA {torch.version.cuda}\n"
    )
    tests = ["-m", "pytest", "--confcutdir=tests/gpu", "-m", "gpu", "-v", "-rfEs", "--tb=short", "tests/gpu"]
    if importlib.util.find_spec("xdist"):
        # Most of the time goes to compiling kernels, on the host.
        tests.append(f"--numprocesses={min(len(os.sched_getaffinity(0)), MAX_WORKERS)}")
    have_passed = [
        run_section("Tests", [*tests, *pytest_flags], TEST_SECONDS, report),
        run_section("Decoding", [Path(__file__).with_name("gpu_decoding.py")], BENCHMARK_SECONDS, report),
    ]
    print(f"The report is {report}")
    return all(have_passed)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2:]))

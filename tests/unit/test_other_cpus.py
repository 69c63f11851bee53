"""The kernels' forms for processors other than this one: run where that is possible, and else compiled."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from triptych.kernels.cpu.target import FEATURES, IS_X86, MULTIPLIES_BFLOAT16

pytestmark = pytest.mark.slow

UNIT_TESTS = Path(__file__).parent
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
RUNNABLE_CPUS = {"generic": ""}
"""The LLVM features of each other CPU whose code this machine can run."""
if "+avx512f" in FEATURES:
    RUNNABLE_CPUS["haswell"] = AVX2
    if "+avxvnni" in FEATURES:
        RUNNABLE_CPUS["alderlake"] = f"{AVX2},+avxvnni"


def run_python(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def run_kernel_tests(*options, **variables):
    # The kernels' usual cache has a folder for each CPU, so they are compiled again only after an edit.
    run_python("-m", "pytest", "-q", *options, *sorted(UNIT_TESTS.glob("test_*_kernels.py")), **variables)


@pytest.mark.parametrize("cpu_name", RUNNABLE_CPUS)
def test_the_kernel_tests_pass_when_compiled_for_another_cpu(cpu_name):
    run_kernel_tests(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=RUNNABLE_CPUS[cpu_name])


if not MULTIPLIES_BFLOAT16:

    def test_the_kernel_tests_pass_on_emulated_avx512():
        run_kernel_tests("-p", "support.emulated_avx512")


if IS_X86:

    @pytest.mark.parametrize(
        ("cpu_name", "features", "instructions"),
        [
            ("znver2", AVX2, ["vpmaddubsw.*ymm", "vpsraw.*ymm"]),
            ("alderlake", f"{AVX2},+avxvnni", ["vpdpbusd.*ymm"]),
            ("skylake-avx512", AVX512, ["vpmaddubsw.*zmm", "vpmaddwd.*zmm"]),
            ("znver4", f"{AVX512},+avx512vnni,+avx512bf16", ["vpdpbusd.*zmm", "vdpbf16ps.*zmm"]),
        ],
    )
    def test_each_cpus_own_instructions_are_used(cpu_name, features, instructions):
        script = UNIT_TESTS.parent / "support" / "microkernel_assembly.py"
        assembly = run_python(script, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features)
        assert [each for each in instructions if not re.search(each, assembly)] == []

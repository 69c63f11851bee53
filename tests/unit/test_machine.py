"""The cores and memory that a container's cgroup limits leave."""

import pytest

from triptych.core.machine import usable_cores, usable_memory

CGROUP_V2_FILES = {"cpu.max": "150000 100000", "memory.max": "4096"}
CGROUP_V1_FILES = {
    "cpu/cpu.cfs_quota_us": "50000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "4096",
}


@pytest.mark.parametrize("files", [CGROUP_V2_FILES, CGROUP_V1_FILES], ids=["v2", "v1"])
def test_cgroup_limits_apply(tmp_path, files):
    for name, text in files.items():
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert usable_cores(tmp_path) == 1
    assert usable_memory(tmp_path) == 4096


def test_unlimited_cgroup_has_the_whole_machine(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")

"""The memory without which `triptych serve` refuses to start."""

from triptych.models.planning.memory_plan import MAPPED_FILES, gateway_plan, host_plan


def required_bytes(family, settings, stages):
    plans = [gateway_plan(), *(host_plan(stage, family, settings) for stage in stages)]
    return sum(sum(plan.values()) - plan.get(MAPPED_FILES, 0) for plan in plans)

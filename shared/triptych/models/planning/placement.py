"""Assigns each stage a device and a fraction of GPU memory, and rejects a deployment that would not fit."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.core.settings import DECODER, ENCODER, INTEGER_BITS, Settings, flag
from triptych.core.sizes import GIB, MIB, format_size
from triptych.kernels.cuda.devices import NO_DRIVER, Device
from triptych.models.family import Family
from triptych.models.planning.cache_growth import grow_default_caches
from triptych.models.planning.flag_suggestions import Overrides, out_of_memory_error, suggest_flags
from triptych.models.planning.machine import THIS_MACHINE, Machine
from triptych.models.planning.memory_plan import (
    MAPPED_FILES,
    Plan,
    format_parts,
    gateway_plan,
    gpu_plan,
    host_plan,
    replicas,
)
from triptych.models.planning.transient_memory import Transient, gateway_transients, stage_transients

logger = logging.getLogger(__name__)

_Planner = Callable[[str, Family, Settings], Plan]
"""`host_plan` or `gpu_plan`."""

_DEFAULT_GPU_MEMORY_UTILIZATION = 0.9
_MAX_ENCODER_HEADROOM_BYTES = 1 * GIB
"""The most GPU memory that an encoder gets beyond its plan, if a decoder could use the rest."""
_GPU_SIZE_TOLERANCE_BYTES = 64 * MIB
"""GPUs whose total memory differs by at most this much count as the same size."""
_SUGGESTION_FILL_FRACTION = 0.97
"""How much of the available memory suggested flags may use. Free memory will differ a little next time."""


@dataclass(frozen=True)
class _Stage:
    """One model's tokenizer, encoder or decoder, with the settings that all its replicas run with."""

    model_index: int
    name: str
    num_replicas: int
    family: Family
    settings: Settings


@dataclass(frozen=True)
class _Deployment:
    """Everything that one command starts on this machine."""

    models: Sequence[tuple[Family, Settings]]
    only_stage: str | None
    """The stage that is being started alone, as one replica. None means all stages and all their replicas."""
    machine: Machine

    def stages(self, overrides: Overrides) -> list[_Stage]:
        """Lists the stages that would run if `overrides` were applied to every model's settings."""
        stages = []
        for model_index, (family, settings) in enumerate(self.models):
            family = replace(family, quantization=overrides.get("quantization", family.quantization))
            settings = replace(settings, **overrides)
            replica_counts = {self.only_stage: 1} if self.only_stage else replicas(family, settings)
            for name, num_replicas in replica_counts.items():
                if num_replicas:
                    stages.append(_Stage(model_index, name, num_replicas, family, settings.for_stage(name)))
        return stages

    def required_memory(self, planner: _Planner, overrides: Overrides) -> Counter[str]:
        """Sums the memory plans of all replicas under `overrides`. The result is in bytes, by purpose."""
        required: Counter[str] = Counter()
        for stage in self.stages(overrides):
            for purpose, num_bytes in planner(stage.name, stage.family, stage.settings).items():
                required[purpose] += stage.num_replicas * num_bytes
        if planner is host_plan and not self.only_stage:
            required.update(gateway_plan())
        del required[MAPPED_FILES]
        return required

    def transients(self) -> list[Transient]:
        """Lists the transient memory of every process, the gateway's included."""
        transients = []
        for stage in self.stages({}):
            transients += stage.num_replicas * stage_transients(stage.name, stage.family, stage.settings)
        if not self.only_stage:
            _, settings = self.models[0]
            transients += gateway_transients(settings)
        return transients


def place(
    models: Sequence[tuple[Family, Settings]], only_stage: str | None = None, machine: Machine = THIS_MACHINE
) -> list[dict[str, Settings]]:
    """Returns each model's settings by stage name, with its device, GPU share and cache size resolved.

    With `only_stage`, one replica of that stage is placed alone. Raises `StartupError` if the stages would
    not fit in GPU or host memory; the message suggests flags with which they would. Logs a warning if they
    fit, but might not under the largest requests.
    """
    models = [(family, _resolve_devices(settings, machine)) for family, settings in models]
    available_bytes = machine.available_bytes()
    if only_stage in (None, DECODER):
        spare_bytes = (
            available_bytes - _Deployment(models, only_stage, machine).required_memory(host_plan, {}).total()
        )
        models = grow_default_caches(models, spare_bytes, is_lone_decoder=bool(only_stage))
    deployment = _Deployment(models, only_stage, machine)

    stages = deployment.stages({})
    for stage in stages:
        if stage.name == DECODER:
            _check_room_for_state(stage.family, stage.settings)
    if any(stage.settings.is_on_gpu for stage in stages):
        stages = _place_on_gpu(deployment, stages)
    else:
        _log_ignored_gpu_flags([settings for _, settings in models])
        stages = deployment.stages({"gpu_memory_utilization": None, "enforce_eager": False})
    _check_fits(deployment, host_plan, memory_name="memory", available_bytes=available_bytes)
    _warn_of_peak(deployment, available_bytes=available_bytes)

    placed: list[dict[str, Settings]] = [{} for _ in models]
    for stage in stages:
        placed[stage.model_index][stage.name] = stage.settings
    return placed


def _resolve_devices(settings: Settings, machine: Machine) -> Settings:
    """Replaces "auto" in `device` and `encoder_device` with "cpu" or "cuda"."""
    encoder_device = settings.encoder_device
    if encoder_device:
        encoder_device = _resolve_device(encoder_device, settings.kernels, machine)
    device = _resolve_device(settings.device, settings.kernels, machine)
    if settings.quantization in INTEGER_BITS and "cuda" in (device, encoder_device):
        raise StartupError(
            f"--quantization {settings.quantization} runs only on a CPU; give --device cpu, or use fp8"
        )
    return replace(settings, device=device, encoder_device=encoder_device)


def _resolve_device(device: str, kernels: str, machine: Machine) -> str:
    """Returns "cpu" or "cuda" for a value of `--device`. Raises if "cuda" is asked for and cannot be used."""
    if device == "cpu":
        return "cpu"
    if kernels == "reference":
        if device == "cuda":
            raise StartupError("--kernels reference runs only on a CPU")
        return "cpu"
    _, problem = machine.find_devices()
    if not problem:
        return "cuda"
    if device == "cuda":
        raise StartupError(f"the device cannot be cuda: {problem}")
    if problem != NO_DRIVER:
        logger.warning("using the CPU, since %s", problem)
    return "cpu"


def _check_room_for_state(family: Family, settings: Settings) -> None:
    """Raises if the cache that the flag gives could not hold one request's recurrent state."""
    cache_bytes = settings.kv_cache_memory_bytes
    state_bytes = family.kv_cache_layout(settings.tensor_parallel_size).state_bytes
    if cache_bytes and cache_bytes <= state_bytes:
        raise StartupError(
            f"--kv-cache-memory-bytes is {format_size(cache_bytes)}, "
            f"but the recurrent state of one request takes {format_size(state_bytes)} of it"
        )


def _log_ignored_gpu_flags(models: list[Settings]) -> None:
    for name in ("gpu_memory_utilization", "enforce_eager"):
        if any(getattr(settings, name) for settings in models):
            logger.info("%s is ignored: no GPU is used", flag(name))


def _place_on_gpu(deployment: _Deployment, stages: list[_Stage]) -> list[_Stage]:
    """Checks that the GPU stages fit, and returns `stages` with each one's `gpu_memory_utilization` set."""
    gpu_stages = [stage for stage in stages if stage.settings.is_on_gpu]
    gpu = _limiting_gpu(gpu_stages, deployment.machine)
    allowed_bytes = int(_gpu_memory_utilization(gpu_stages) * gpu.total_bytes)
    available_bytes = min(allowed_bytes, gpu.free_bytes)
    required = deployment.required_memory(gpu_plan, {})
    required_bytes = required.total()

    if available_bytes < required_bytes <= gpu.free_bytes:
        required_utilization = cdiv(100 * required_bytes, gpu.total_bytes) / 100
        if required_utilization <= 1:
            suggestion = f"--gpu-memory-utilization {required_utilization}"
            raise out_of_memory_error("GPU memory", required, available_bytes, suggestion)
    _check_fits(deployment, gpu_plan, memory_name="GPU memory", available_bytes=available_bytes)
    if available_bytes < allowed_bytes and not deployment.only_stage:
        logger.warning("others use the GPU too, so only its free %s is taken", format_size(available_bytes))
    return _divide_gpu_memory(
        stages, spare_bytes=available_bytes - required_bytes, total_bytes=gpu.total_bytes
    )


def _limiting_gpu(gpu_stages: list[_Stage], machine: Machine) -> Device:
    """Returns the first GPU, with its free memory lowered to the least among the GPUs that will be used.

    Every stage runs on the first GPU, and each further rank of a decoder needs as much memory on the next.
    """
    gpus, _ = machine.find_devices()
    tp_sizes = [stage.settings.tensor_parallel_size for stage in gpu_stages if stage.name == DECODER]
    tp_size = max(tp_sizes, default=1)
    if tp_size > len(gpus):
        raise StartupError(f"--tensor-parallel-size is {tp_size}, but the number of GPUs is {len(gpus)}")
    used_gpus = gpus[:tp_size]
    if any(abs(gpu.total_bytes - gpus[0].total_bytes) > _GPU_SIZE_TOLERANCE_BYTES for gpu in used_gpus):
        raise StartupError("the ranks need GPUs of one size; choose them with CUDA_VISIBLE_DEVICES")
    return replace(gpus[0], free_bytes=min(gpu.free_bytes for gpu in used_gpus))


def _gpu_memory_utilization(gpu_stages: list[_Stage]) -> float:
    """Returns the fraction of the GPU that all the stages together may use. The models must agree on it."""
    values = {
        stage.settings.gpu_memory_utilization or _DEFAULT_GPU_MEMORY_UTILIZATION for stage in gpu_stages
    }
    if len(values) > 1:
        raise StartupError("--gpu-memory-utilization is for all models together, so give it once")
    return values.pop()


def _divide_gpu_memory(stages: list[_Stage], *, spare_bytes: int, total_bytes: int) -> list[_Stage]:
    """Sets each stage's `gpu_memory_utilization` to cover its plan and its part of `spare_bytes`.

    Each encoder gets some headroom, and the decoders divide the rest for their KV caches.
    """
    gpu_stages = [stage for stage in stages if stage.settings.is_on_gpu]
    num_encoders = sum(stage.num_replicas for stage in gpu_stages if stage.name == ENCODER)
    num_decoders = sum(stage.num_replicas for stage in gpu_stages if stage.name == DECODER)
    bytes_per_encoder = spare_bytes // max(num_encoders, 1)
    if num_decoders:
        bytes_per_encoder = min(bytes_per_encoder // 4, _MAX_ENCODER_HEADROOM_BYTES)
    bytes_per_decoder = (spare_bytes - num_encoders * bytes_per_encoder) // max(num_decoders, 1)

    placed = []
    for stage in stages:
        utilization = None
        if stage.settings.is_on_gpu:
            planned_bytes = sum(gpu_plan(stage.name, stage.family, stage.settings).values())
            extra_bytes = bytes_per_encoder if stage.name == ENCODER else bytes_per_decoder
            # Add a byte, or rounding could leave the stage's fraction one byte short of its plan.
            utilization = min((planned_bytes + extra_bytes + 1) / total_bytes, 1)
        settings = replace(stage.settings, gpu_memory_utilization=utilization)
        placed.append(replace(stage, settings=settings))
    return placed


def _check_fits(
    deployment: _Deployment, planner: _Planner, *, memory_name: str, available_bytes: int
) -> None:
    """Raises `StartupError`, with suggested flags, if the deployment needs more than `available_bytes`."""
    required = deployment.required_memory(planner, {})
    if required.total() <= available_bytes:
        return

    def fits(overrides: Overrides) -> bool:
        required_bytes = deployment.required_memory(planner, overrides).total()
        return required_bytes <= _SUGGESTION_FILL_FRACTION * available_bytes

    suggestion = suggest_flags(deployment.models, fits)
    raise out_of_memory_error(memory_name, required, available_bytes, suggestion)


def _warn_of_peak(deployment: _Deployment, *, available_bytes: int) -> None:
    """Logs a warning, with the flags that would help, if the plan and its transients exceed the memory."""
    planned = deployment.required_memory(host_plan, {})
    transient_bytes: Counter[str] = Counter()
    flags: list[str] = []
    for transient in deployment.transients():
        transient_bytes[transient.purpose] += transient.num_bytes
        flags += transient.flags
    peak_bytes = planned.total() + transient_bytes.total()
    if peak_bytes <= available_bytes:
        return
    flags += [purpose for purpose, size in planned.items() if size and purpose.startswith("--")]
    logger.warning(
        "the largest requests could take memory use to %s, and %s is available (%s planned, and for a "
        "while %s)%s",
        format_size(peak_bytes),
        format_size(available_bytes),
        format_size(planned.total()),
        format_parts(transient_bytes),
        f"; to lower the peak, reduce {', '.join(dict.fromkeys(flags))}" if flags else "",
    )

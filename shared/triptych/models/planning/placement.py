"""Gives each stage its device and its share of a GPU, and refuses to start what would not fit."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from triptych.core.errors import StartupError
from triptych.core.machine import usable_memory
from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.sizes import GIB, MIB, format_size
from triptych.kernels.cuda.devices import NO_DRIVER, Device, find_devices
from triptych.models.family import Family
from triptych.models.planning.memory_plan import (
    Plan,
    gpu_plan,
    host_plan,
    kv_bytes_per_token,
    kv_cache_bytes,
    replicas,
)

logger = logging.getLogger(__name__)

Deployment = Sequence[tuple[Family, Settings]]
Changes = dict[str, object]
_DEFAULT_SHARE = 0.9
_LEAST_KV_MIB = 64
_ENCODER_MARGIN, _SAME_SIZE = 1 * GIB, 64 * MIB
_SAVINGS: Changes = {
    "max_num_batched_tokens": 256,
    "max_encoder_streams": 1,
    "encoder_cache_bytes": 0,
    "encoder_replicas": 1,
    "decoder_replicas": 1,
    "max_num_seqs": 16,
    "quantization": "fp8",
    "encoder_device": "cpu",
    "device": "cpu",
}
"""What may be tried beside a smaller KV cache, the least drastic first."""


@dataclass(frozen=True)
class _Stage:
    model: int
    name: str
    count: int
    family: Family
    settings: Settings


def place(models: Deployment, only_stage: str | None = None) -> list[dict[str, Settings]]:
    """For each model, the settings of each of its stages."""
    models = [(family, _with_devices(settings)) for family, settings in models]

    def stages(changes: Changes) -> list[_Stage]:
        return list(_stages(models, only_stage, changes))

    all_stages = stages({})
    if on_gpu := [each for each in all_stages if each.settings.is_on_gpu]:
        card, share = _fullest_card(on_gpu), _share(on_gpu)
        room = min(int(share * card.total), card.free)
        needed = _needs(on_gpu, gpu_plan).total()
        if room < needed <= card.free and (larger := -(-100 * needed // card.total) / 100) <= 1:
            raise _refusal("GPU memory", _needs(on_gpu, gpu_plan), room, f"--gpu-memory-utilization {larger}")
        _require("GPU memory", room, models, lambda changes: _needs(stages(changes), gpu_plan))
        if room < int(share * card.total) and not only_stage:
            logger.warning("others use the GPU too, so only its free %s is taken", format_size(room))
        all_stages = _with_shares(all_stages, room - needed, card)
    else:
        _note_unused_flags([settings for _, settings in models])
        all_stages = stages({"gpu_memory_utilization": None, "enforce_eager": False})
    if not only_stage and any(
        each.settings.kernels == "auto" and not each.settings.uses_tuned_kernels
        for each in all_stages
        if each.name != TOKENIZER
    ):
        logger.warning("on a CPU, a 16-bit --dtype is slower than auto, and unpacks quantised weights")
    _require("memory", usable_memory(), models, lambda changes: _needs(stages(changes), host_plan))
    return [
        {each.name: each.settings for each in all_stages if each.model == index}
        for index in range(len(models))
    ]


def _with_devices(settings: Settings) -> Settings:
    def settle(device: str) -> str:
        if device == "cuda" and settings.kernels == "reference":
            raise StartupError("--kernels reference runs only on a CPU")
        if device == "cuda" and (problem := find_devices()[1]):
            raise StartupError(f"the device cannot be cuda: {problem}")
        if device != "auto":
            return device
        if settings.kernels != "auto":
            return "cpu"
        if (problem := find_devices()[1]) not in ("", NO_DRIVER):
            logger.warning("using the CPU, since %s", problem)
        return "cpu" if problem else "cuda"

    encoder = settings.encoder_device and settle(settings.encoder_device)
    return replace(settings, device=settle(settings.device), encoder_device=encoder)


def _stages(models: Deployment, only_stage: str | None, changes: Changes) -> Iterator[_Stage]:
    for index, (family, settings) in enumerate(models):
        family = replace(family, to_fp8=family.to_fp8 or "quantization" in changes)
        settings = replace(settings, **changes)  # type: ignore[arg-type]
        for name, count in ({only_stage: 1} if only_stage else replicas(family, settings)).items():
            if count:
                yield _Stage(index, name, count, family, settings.for_stage(name))


def _needs(stages: list[_Stage], plan: Callable[[str, Family, Settings], Plan]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in stages:
        total.update(
            {name: each.count * size for name, size in plan(each.name, each.family, each.settings).items()}
        )
    return total


def _fullest_card(on_gpu: list[_Stage]) -> Device:
    """Every stage has the first card, and a decoder's further ranks need as much of the next ones."""
    cards, _ = find_devices()
    ranks = max(each.settings.tensor_parallel_size if each.name == DECODER else 1 for each in on_gpu)
    if ranks > len(cards):
        raise StartupError(f"--tensor-parallel-size is {ranks}, but the number of GPUs is {len(cards)}")
    if any(abs(each.total - cards[0].total) > _SAME_SIZE for each in cards[:ranks]):
        raise StartupError("the ranks need GPUs of one size; choose them with CUDA_VISIBLE_DEVICES")
    return replace(cards[0], free=min(each.free for each in cards[:ranks]))


def _share(on_gpu: list[_Stage]) -> float:
    if len(shares := {each.settings.gpu_memory_utilization or _DEFAULT_SHARE for each in on_gpu}) > 1:
        raise StartupError("--gpu-memory-utilization is for all models together, so give it once")
    return shares.pop()


def _with_shares(stages: list[_Stage], spare: int, card: Device) -> list[_Stage]:
    """What is spare goes to the KV caches, apart from a margin for each encoder."""
    decoders, encoders = (
        sum(each.count for each in stages if each.settings.is_on_gpu and each.name == name)
        for name in (DECODER, ENCODER)
    )
    margin = spare // max(encoders, 1)
    margin = min(margin // 4, _ENCODER_MARGIN) if decoders else margin

    def with_share(stage: _Stage) -> _Stage:
        if not stage.settings.is_on_gpu:
            return replace(stage, settings=replace(stage.settings, gpu_memory_utilization=None))
        extra = margin if stage.name == ENCODER else (spare - encoders * margin) // decoders
        size = sum(gpu_plan(stage.name, stage.family, stage.settings).values()) + extra
        # Rounded up, or the stage would find its share a byte short of its plan.
        share = min((size + 1) / card.total, 1)
        return replace(stage, settings=replace(stage.settings, gpu_memory_utilization=share))

    return list(map(with_share, stages))


def _note_unused_flags(models: list[Settings]) -> None:
    for name in ("gpu_memory_utilization", "enforce_eager"):
        if any(getattr(each, name) for each in models):
            logger.info("--%s is ignored: no GPU is used", name.replace("_", "-"))


def _require(kind: str, available: int, models: Deployment, needs: Callable[[Changes], Counter[str]]) -> None:
    if needs({}).total() > available:
        # A little is left over, since the free memory will not be quite the same at the next try.
        remedy = _remedy(models, lambda changes: needs(changes).total() <= 0.97 * available)
        raise _refusal(kind, needs({}), available, remedy)


def _refusal(kind: str, needs: Counter[str], available: int, remedy: str | None) -> StartupError:
    parts = ", ".join(f"{format_size(size)} for {purpose}" for purpose, size in needs.items() if size)
    return StartupError(
        f"not enough {kind}: {format_size(needs.total())} is needed and {format_size(available)} "
        f"is available ({parts}); "
        + (f"it would fit with {remedy}" if remedy else "no flag would make it fit")
    )


def _remedy(models: Deployment, fits: Callable[[Changes], bool]) -> str | None:
    asked = max(kv_cache_bytes(*model) for model in models)

    def largest_cache(changes: Changes) -> int:
        size = asked
        while size and not fits(changes | {"kv_cache_memory_bytes": size}):
            size = smaller * MIB if (smaller := size // MIB * 9 // 10) >= _LEAST_KV_MIB else 0
        return size

    is_plain = not any(family.checkpoint.quantization_config for family, _ in models)
    savings = [each for each in _SAVINGS.items() if is_plain or each[0] != "quantization"]
    trials = (dict(savings[:count]) for count in range(len(savings) + 1))
    if (changes := next((each for each in trials if largest_cache(each)), None)) is None:
        return None
    for name in reversed(list(changes)):
        others = {each: value for each, value in changes.items() if each != name}
        changes = others if largest_cache(others) else changes
    if (size := largest_cache(changes)) < asked:
        changes["kv_cache_memory_bytes"] = f"{size // MIB}MiB"
        tokens = min(size // kv_bytes_per_token(*model) for model in models)
        if any(tokens < settings.context_length(family.context_length) for family, settings in models):
            changes["max_model_len"] = tokens // 256 * 256 or tokens
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())

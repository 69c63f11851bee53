"""Every setting, declared once. Flags, TRIPTYCH_* variables and config file keys are derived from here."""

from dataclasses import dataclass, fields, replace
from typing import Any

from triptych.core.settings.declaration import DECODER, ENCODER, GATEWAY, SERVE, TOKENIZER, Declaration, flag
from triptych.core.settings.model_groups import (
    DEFAULT_MEDIA_LIMIT,
    DEFAULT_REQUEST_PIXELS,
    INTEGER_BITS,
    ChatSettings,
    CheckpointSettings,
    DeviceSettings,
    EncoderSettings,
    FetchSettings,
    MediaSettings,
    SchedulingSettings,
)
from triptych.core.settings.server_groups import (
    AddressSettings,
    FailoverSettings,
    LimitSettings,
    ProxySettings,
    SecuritySettings,
    TelemetrySettings,
)

__all__ = [
    "DECLARATIONS",
    "DECODER",
    "ENCODER",
    "GATEWAY",
    "INTEGER_BITS",
    "SECRETS",
    "SERVE",
    "TOKENIZER",
    "Settings",
    "flag",
]

SECRETS = ("api_key", "media_proxy", "otlp_traces_endpoint")
"""The settings that may hold credentials. They are left out of reprs and of subprocesses' command lines."""
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


@dataclass(frozen=True)
class Settings(
    CheckpointSettings,
    DeviceSettings,
    SchedulingSettings,
    EncoderSettings,
    MediaSettings,
    FetchSettings,
    ChatSettings,
    AddressSettings,
    FailoverSettings,
    TelemetrySettings,
    ProxySettings,
    SecuritySettings,
    LimitSettings,
):
    """The configuration of a server, a model or one service. Each field is the flag of the same name."""

    model: str = ""
    """The model's hub name or folder. It is a positional argument, not a flag."""

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if name not in SECRETS]
        return f"Settings({', '.join(shown)})"

    @property
    def request_pixel_limit(self) -> int:
        """The most pixels that one request's images may have together."""
        return self.max_request_pixels or max(DEFAULT_REQUEST_PIXELS, self.max_image_pixels)

    def logs_requests(self, *, over_http: bool) -> bool:
        """Returns whether a request gets its line in the log."""
        is_disabled = self.disable_log_requests or (over_http and self.disable_uvicorn_access_log)
        return self.enable_log_requests and not is_disabled

    def media_limit(self, modality: str) -> int:
        """Returns how many attachments of a modality, such as "image", one request may have."""
        return self.limit_mm_per_prompt.get(modality, DEFAULT_MEDIA_LIMIT)

    def for_stage(self, stage: str) -> "Settings":
        """Returns a copy in which `device` is the device that `stage` runs on."""
        if stage == TOKENIZER:
            device = "cpu"
        elif stage == ENCODER:
            device = self.encoder_device or self.device
        else:
            device = self.device
        return replace(self, device=device, encoder_device=None)

    @property
    def is_on_gpu(self) -> bool:
        """Whether `device` is a GPU. It is false for "auto", which placement resolves first."""
        return self.device == "cuda"

    @property
    def requested_dtype(self) -> str:
        """`dtype` with its aliases resolved: "auto", "float32", "bfloat16" or "float16"."""
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def uses_tuned_kernels(self) -> bool:
        """Whether the tuned kernels run in place of the reference ones."""
        return self.kernels == "auto"

    @property
    def token_budget(self) -> int:
        """The most tokens in one decoder step: `max_num_batched_tokens`, or the device's default."""
        default = 2048 if self.is_on_gpu else 256
        return self.max_num_batched_tokens or default

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names under which the model is served. The first is its main name, and the rest are aliases."""
        return self.served_model_name or (self.model,)

    @property
    def config_overrides(self) -> dict[str, Any]:
        """`hf_overrides`, with the fields that `rope_scaling` and `rope_theta` set."""
        flags = {"rope_scaling": dict(self.rope_scaling), "rope_theta": self.rope_theta}
        return dict(self.hf_overrides) | {name: value for name, value in flags.items() if value}

    def context_length(self, checkpoint_limit: int) -> int:
        """Returns the most tokens in a sequence: the checkpoint's limit, lowered by `max_model_len`."""
        # One flag applies to all of a server's models, so a value above one model's limit is not an error.
        return min(self.max_model_len or checkpoint_limit, checkpoint_limit)


DECLARATIONS: dict[str, Declaration] = {
    setting.name: setting.metadata["declaration"] for setting in fields(Settings) if setting.metadata
}
"""The declaration of every setting but `model`, by field name."""

"""Builds a transformers model without weights, and runs its language model on a packed batch."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.initialization import no_init_weights

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError

logger = logging.getLogger(__name__)

Attend = Callable[..., Tensor]
"""An attention function. It takes (module, query, key, value, mask, **options) as transformers passes them,
with [batch, heads, tokens, head_dim] tensors, and returns [batch, tokens, heads, head_dim]."""

UNMASKED_ATTENTION = "triptych"
"""The attention implementation for which transformers makes no masks."""
_attend: ContextVar[Attend] = ContextVar("attend")

_DROPPED_FIELDS = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation\w*")
"""Config fields that could make transformers fetch code, or quantize the model itself."""


class Unsupported(Exception):
    """The reason why a model cannot be served through transformers, as a clause such as "it has no head"."""


@contextmanager
def refusing(checkpoint: Checkpoint, doing: str) -> Iterator[None]:
    """Turns `Unsupported`, or any failure of transformers' code while `doing` something, into a refusal."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        logger.debug("transformers failed", exc_info=True)
        reason = str(error)
        if not isinstance(error, Unsupported):
            reason = f"{doing} failed with {type(error).__name__}: {' '.join(reason.split())[:300]}"
        model_type = checkpoint.config.get("model_type")
        raise StartupError(
            f"{checkpoint.name} has the model type {model_type!r}, "
            f"which cannot be served through transformers: {reason}"
        ) from None


def register_attention(name: str) -> None:
    """Registers an attention implementation that calls the function given to `attending_with`."""

    def forward(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        return _attend.get()(module, query, key, value, attention_mask, **options), None

    AttentionInterface.register(name, forward)


register_attention(UNMASKED_ATTENTION)


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    """Makes the models that this thread runs within the block call `attend`, and compute no gradients."""
    token = _attend.set(attend)
    try:
        with torch.no_grad():
            yield
    finally:
        _attend.reset(token)


def configs_of(module: nn.Module) -> list[PreTrainedConfig]:
    """Returns the distinct configs that a module and its descendants read."""
    configs = (getattr(each, "config", None) for each in module.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


def set_attention(module: nn.Module, name: str) -> None:
    """Selects the attention implementation of a module and its descendants."""
    for config in configs_of(module):
        config._attn_implementation = {"": name}


def load_config(checkpoint: Checkpoint) -> Any:
    """Returns the checkpoint's config as transformers' own class, whatever code the checkpoint names."""
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        reason = f"transformers {transformers.__version__} does not have it"
        if "auto_map" in checkpoint.config:
            reason += ", and the checkpoint's own code is never run, even with --trust-remote-code"
        raise Unsupported(reason)
    if model_type == "mistral" and "layer_types" in checkpoint.config:
        # As AutoConfig does, since transformers' Mistral would ignore the field.
        model_type = "ministral"
    fields = PreTrainedConfig._decode_special_floats(_without_dropped_fields(checkpoint.config))
    return transformers.CONFIG_MAPPING[model_type].from_dict(fields)


def _without_dropped_fields(value: Any) -> Any:
    """Returns a deep copy of a JSON value."""
    if isinstance(value, list):
        return list(map(_without_dropped_fields, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _without_dropped_fields(each)
        for key, each in value.items()
        if not _DROPPED_FIELDS.fullmatch(key)
    }


def model_class_of(config: Any) -> Any:
    """Returns the class that generates text for a config, from images too if there is one that does."""
    if config.is_encoder_decoder:
        raise Unsupported("it is an encoder-decoder model")
    for name in config.architectures or ():
        saved_class: Any = getattr(transformers, name, None)
        if hasattr(saved_class, "can_generate") and not saved_class.can_generate():
            raise Unsupported(
                f"it was saved as a {name}, which does not generate text, and the encoders that embed or "
                "rerank here are BERT, RoBERTa, XLM-RoBERTa, CLIP and SigLIP"
            )
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise Unsupported("it is neither a causal language model nor one that answers about images")


class Model:
    """A transformers model whose parameters are on the meta device until `modules.materialize` fills them."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> None:
        config = load_config(checkpoint)
        with torch.device("meta"), no_init_weights():
            self.root: Any = model_class_of(config)._from_config(config, dtype=dtype).eval()
        self._compute_buffers()
        self.takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        self.decoder: Any = self.root
        """The language model without its head."""
        while hasattr(self.decoder, "get_decoder") and self.decoder.get_decoder() is not self.decoder:
            self.decoder = self.decoder.get_decoder()
        names = {module: name for name, module in self.root.named_modules()}
        head = self.root.get_output_embeddings()
        if self.decoder is self.root or head is None:
            raise Unsupported("its language model does not have a head that can be run by itself")
        self.decoder_name = names[self.decoder]
        self.head_name = names[head]
        self.embedding_name = names[self.root.get_input_embeddings()]
        self.has_mrope = hasattr(self.root.base_model, "get_rope_index")
        self._output_class: Any = None

    def is_in_decoder(self, name: str) -> bool:
        """Whether a module or a tensor belongs to the language model, its head aside."""
        return f"{name}.".startswith(f"{self.decoder_name}.")

    def is_in_tower(self, name: str) -> bool:
        """Whether a module or a tensor belongs to the image tower, which has all but the language model."""
        return self.takes_images and not f"{name}.".startswith(
            (f"{self.decoder_name}.", f"{self.head_name}.")
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        """Returns the [num_tokens, hidden_size] embeddings of tokens."""
        embeddings: Tensor = self.root.get_submodule(self.embedding_name)(token_ids[None])
        return embeddings[0]

    def decode(self, inputs_embeds: Tensor, positions: Tensor) -> Tensor:
        """Returns the final hidden states. `positions` is [num_tokens], or [3, num_tokens] for M-RoPE."""
        output = self.decoder(
            inputs_embeds=inputs_embeds[None],
            position_ids=positions.unsqueeze(-2),
            use_cache=False,
            return_dict=True,
        )
        self._output_class = type(output)
        hidden_states: Tensor = output.last_hidden_state
        return hidden_states[0]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Returns the logits of hidden states that `decode` has returned.

        Models scale and cap their logits in their outermost `forward`. So that is what runs, with a decoder
        that only hands back the hidden states.
        """
        inputs = hidden_states[None]
        position_ids = torch.zeros(inputs.shape[:2], dtype=torch.int64, device=inputs.device)
        self.decoder.forward = lambda *_, **__: self._output_class(last_hidden_state=inputs)
        try:
            output = self.root(
                inputs_embeds=inputs, position_ids=position_ids, use_cache=False, return_dict=True
            )
        finally:
            del self.decoder.forward
        logits: Tensor = output.logits
        return logits[0]

    def _compute_buffers(self) -> None:
        """Computes the buffers that are not stored, such as rotary frequencies, as `from_pretrained` does."""
        for name, buffer in list(self.root.named_non_persistent_buffers()):
            parent, _, attribute = name.rpartition(".")
            setattr(self.root.get_submodule(parent), attribute, torch.zeros_like(buffer, device="cpu"))
        for module in self.root.modules():
            # Initializing is slow even on the meta device.
            module._is_hf_initialized = all(buffer.is_meta for buffer in module.buffers())
        self.root.initialize_weights()

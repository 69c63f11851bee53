"""One rank's KV cache and buffers, and the forward passes over them that it captures for replay."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.decoder.execution.input_batch import InputBatch, StepBounds
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.decoder.scheduling.request import OutputKind
from triptych.models.layers.forward_batch import ForwardBatch
from triptych.models.layers.kv_cache import KVCache
from triptych.models.layers.language_model import LanguageModel

_MAX_CAPTURED_SHAPES = 64
_GRAPH_SEQ_LENS = (512, 2048, 8192, 32768)
"""The lengths below the context's that have graphs. flash-attn splits a block table's width, used or not."""


@dataclass(frozen=True)
class CapturedForward:
    """A captured forward pass and its buffers. Those of a CUDA graph are padded to the graph's batch size."""

    token_ids: Tensor
    positions: Tensor
    hidden_states: Tensor
    """[num_tokens, hidden_size] The input embeddings before `replay`, and the last layer's output after."""
    logits: Tensor
    """[num_logits, vocab_size] Written by `replay`."""
    broadcast_inputs: list[Tensor]
    """The inputs that only the first rank can compute, and must send to the others."""
    replay: Callable[[], None]


class ForwardRunner:
    """Prepares steps for the model. Every tensor-parallel rank has one."""

    def __init__(self, model: LanguageModel, config: SchedulerConfig) -> None:
        kernels = model.kernels
        self._model = model
        self.kv_cache = KVCache(kernels, model.kv_cache_layout, config.num_blocks)
        self.input_batch = InputBatch(config, kernels.device)
        max_logits = config.max_num_logits if model.has_head else 0
        self._hidden_states = kernels.allocate_activations(config.max_step_tokens, model.hidden_size)
        self._sampled_hidden_states = kernels.allocate_activations(max_logits, model.hidden_size)
        self._logits = kernels.allocate_activations(max_logits, model.vocab_size)
        self._capture_once = functools.lru_cache(_MAX_CAPTURED_SHAPES)(self._capture)

        self._is_on_gpu = kernels.device.type == "cuda"
        self._cuda_graphs: dict[StepBounds, CapturedForward] = {}
        graph_sizes = kernels.graph_batch_sizes if model.spec.supports_cuda_graphs else ()
        self._graph_batch_sizes = sorted({min(size, config.max_num_seqs) for size in graph_sizes})
        self._graph_seq_lens = [length for length in _GRAPH_SEQ_LENS if length < config.max_request_len]
        self._graph_seq_lens.append(config.max_model_len)
        # The largest is captured first, so that the others fit into its memory.
        for size in reversed(self._graph_batch_sizes):
            self.input_batch.copy_to_gpu(size)
            for seq_len in reversed(self._graph_seq_lens):
                bounds = StepBounds(num_seqs=size, max_query_len=1, max_seq_len=seq_len)
                self._cuda_graphs[bounds] = self._capture(size, size, True, bounds, as_graph=True)

    def prepare(self, chunks: Sequence[ScheduledRequest]) -> CapturedForward:
        """Loads a step into the buffers, and returns the forward pass for its shape."""
        batch = self.input_batch
        batch.fill(chunks)
        is_decode = batch.num_tokens == batch.num_seqs == batch.num_logits
        # The CPU kernels read the sizes from the buffers, so one captured pass serves all lengths.
        bounds = StepBounds.of(chunks) if self._is_on_gpu else None
        if is_decode and bounds and (graph_bounds := self._smallest_graph(bounds)):
            batch.copy_to_gpu(graph_bounds.num_seqs)
            return self._cuda_graphs[graph_bounds]
        batch.copy_to_gpu(batch.num_tokens)
        has_prompt_outputs = any(kind is not OutputKind.SAMPLE for chunk in chunks for kind in chunk.outputs)
        return self._capture_once(
            batch.num_tokens,
            batch.num_logits,
            is_decode,
            bounds,
            batch.has_bidirectional_spans,
            has_prompt_outputs,
        )

    def _smallest_graph(self, step: StepBounds) -> StepBounds | None:
        """Returns the key of the smallest CUDA graph that holds a decode step, if any does."""
        sizes = [size for size in self._graph_batch_sizes if size >= step.num_seqs]
        seq_lens = [length for length in self._graph_seq_lens if length >= step.max_seq_len]
        return StepBounds(sizes[0], 1, seq_lens[0]) if sizes and seq_lens else None

    def _capture(
        self,
        num_tokens: int,
        num_logits: int,
        is_decode: bool,
        bounds: StepBounds | None,
        has_bidirectional_spans: bool = False,
        has_prompt_outputs: bool = False,
        as_graph: bool = False,
    ) -> CapturedForward:
        """Records the kernel calls of a forward pass with this shape."""
        model = self._model
        batch = self.input_batch
        hidden_states = self._hidden_states[:num_tokens]
        sampled_hidden_states = self._sampled_hidden_states[:num_logits]
        logits = self._logits[:num_logits]
        logits_indices = batch.logits_indices(num_logits)
        seq_indices = batch.seq_indices(num_tokens)

        rope_positions = batch.positions(num_tokens)
        if model.mrope:
            rope_positions = torch.arange(num_tokens, device=model.kernels.device)
        forward_batch = ForwardBatch(
            positions=rope_positions,
            rope_tables=model.rope_tables,
            kv_caches=self.kv_cache.layers,
            state_blocks=self.kv_cache.state_blocks,
            slot_mappings=[group.slot_mapping(num_tokens) for group in batch.groups],
            attn_metadata=[
                group.attn_metadata(seq_indices, is_decode, has_bidirectional_spans, bounds)
                for group in batch.groups
            ],
            output_indices=None if is_decode or has_prompt_outputs else logits_indices,
        )

        def forward() -> None:
            model.forward(hidden_states, forward_batch)
            if len(logits):
                model.kernels.index_select(hidden_states, logits_indices, sampled_hidden_states)
                model.compute_logits(sampled_hidden_states, logits)

        return CapturedForward(
            token_ids=batch.token_ids(num_tokens),
            positions=batch.positions(num_tokens),
            hidden_states=hidden_states,
            logits=logits,
            broadcast_inputs=[hidden_states, *model.extra_inputs(num_tokens)],
            replay=model.kernels.capture(forward, as_graph=as_graph),
        )

"""The kernel interface on a CPU, which turns each call into commands for the thread pool."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.cpu import (
    attention,
    bfloat16_inputs,
    delta_net,
    elementwise,
    embedding,
    experts,
    gemm,
    gemm_tasks,
    integer_packing,
    kv_cache,
    packing,
    per_token,
    quantize_inputs,
)
from triptych.kernels.cpu.command_buffer import CommandBuffer, Operation
from triptych.kernels.cpu.kv_cache import BLOCK_SIZE
from triptych.kernels.cpu.memory import Arena, GrowingBuffer, padded_stride, reserve
from triptych.kernels.cpu.operands import array_ptr, matrix_ptr, paged_state_operands, scalar
from triptych.kernels.cpu.target import CPU_NAME, LANES, MULTIPLIES_BFLOAT16
from triptych.kernels.cpu.thread_pool import ThreadPool
from triptych.kernels.integer_rounding import GROUP_SIZE
from triptych.kernels.interface import (
    Activation,
    AttentionMetadata,
    ExpertAssignment,
    GatedDeltaRule,
    LayerKVCache,
    Linear,
    Norm,
    PagedState,
    Routing,
)
from triptych.kernels.per_head import project_each_head
from triptych.kernels.quantization import Weight
from triptych.kernels.reference import loop_over_experts
from triptych.kernels.split_linear import SplitLinear


class CpuKernels:
    """The `Kernels` interface in Numba, with float32 arithmetic whose bits do not depend on the batch."""

    dtype = torch.float32
    device = torch.device("cpu")
    graph_batch_sizes: tuple[int, ...] = ()
    block_size = BLOCK_SIZE

    def __init__(self, threads: int, requested_dtype: str = "auto") -> None:
        """A 16-bit `requested_dtype` is the type of KV caches that name none. Activations stay float32."""
        self.requested_dtype = requested_dtype
        self.name = f"cpu ({CPU_NAME}, {32 * LANES}-bit vectors, {threads} threads)"
        self._full_pool = ThreadPool(threads)
        self._half_pool = ThreadPool(max(threads // 2, 1))
        self._active_pool = self._full_pool
        self._arena = Arena()
        self._rounded_inputs = GrowingBuffer()
        self._captured: list[Any] | None = None
        """During `capture`, the command buffers so far, with the `call_eagerly` functions between them."""

    def pack(
        self,
        weight: Weight | list[Weight],
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
        integer_bits: int = 0,
    ) -> Linear:
        parts = packing.as_parts(weight)
        if integer_bits:
            return integer_packing.pack(
                parts, bias, activation, num_bits=integer_bits, arena=self._arena, run=self._run
            )
        in_bfloat16 = MULTIPLIES_BFLOAT16 and self.requested_dtype == "bfloat16"
        return packing.pack(
            parts,
            bias,
            activation,
            small_batch=small_batch,
            in_bfloat16=in_bfloat16,
            arena=self._arena,
            run=self._run,
        )

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        packed = [layer for layer in layers if isinstance(layer, packing.PackedLinear)]
        # Experts run one by one if one is several GEMMs, or if they round their inputs differently.
        input_kinds = {(layer.is_integer, layer.is_rotated, layer.has_bfloat16_inputs) for layer in packed}
        can_group = len(packed) == len(layers) and len(input_kinds) == 1
        return gemm_tasks.PackedExperts(packed) if can_group else layers

    def block_bytes(self, spec: KVCacheSpec) -> int:
        return spec.num_layers * spec.num_kv_heads * self._head_layout(spec).num_bytes

    def allocate_kv_cache(self, spec: KVCacheSpec, num_blocks: int) -> list[LayerKVCache]:
        return self.view_kv_cache(spec, self.allocate_blocks(num_blocks, self.block_bytes(spec)))

    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        return reserve(num_blocks * block_bytes).view(num_blocks, block_bytes)

    def view_kv_cache(self, spec: KVCacheSpec, blocks: Tensor) -> list[LayerKVCache]:
        layout = self._head_layout(spec)
        elements = blocks[:, : self.block_bytes(spec)].view(layout.element_type)
        heads = elements.unflatten(1, (spec.num_layers, spec.num_kv_heads, -1))
        keys = heads[..., : layout.key_numel].unflatten(3, (-1, BLOCK_SIZE))
        values = heads[..., layout.key_numel :]
        return [LayerKVCache(keys[:, layer], values[:, layer], spec) for layer in range(spec.num_layers)]

    def allocate_activations(self, num_tokens: int, width: int) -> Tensor:
        stride = padded_stride(width)
        return self._arena.allocate(num_tokens * stride, self.dtype).view(num_tokens, stride)[:, :width]

    def halve_threads(self, halved: bool) -> None:
        self._active_pool = self._half_pool if halved else self._full_pool

    def progress(self) -> int:
        return self._full_pool.progress() + self._half_pool.progress()

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        if isinstance(layer, SplitLinear):
            layer.run(self, x, out, add=add)
            return
        assert isinstance(layer, packing.PackedLinear)
        num_tokens = x.shape[0]
        x = self._gemm_inputs(x, layer)
        mc = gemm_tasks.rows_per_task(layer, x)
        operation = gemm_tasks.unbound_gemm(layer, min(mc, num_tokens))._replace(
            m=num_tokens,
            mc=mc,
            x=x.data_ptr(),
            x_stride=x.stride(0),
            out=matrix_ptr(out, num_tokens, layer.out_features),
            out_stride=out.stride(0),
            add=add,
        )
        num_tasks = cdiv(num_tokens, mc) * gemm_tasks.tasks_per_row_block(operation)
        self._launch(
            operation,
            num_tasks,
            keep_alive=(x, layer, out),
            scratch_floats=gemm.scratch_floats(layer.in_features, mc),
        )

    def project_heads(
        self, x: Tensor, layers: Sequence[Linear], out: Tensor, appended: Tensor | None = None
    ) -> None:
        project_each_head(self, x, layers, out, appended)

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        if not isinstance(layers, gemm_tasks.PackedExperts):
            self.call_eagerly(lambda: loop_over_experts(self, x, layers, counts, out))
            return
        num_rows = x.shape[0]
        num_experts = len(layers)
        in_features = layers[0].in_features
        x = self._gemm_inputs(x, layers[0], layers, counts)
        mc = gemm_tasks.rows_per_task(layers[0], x)
        plan = experts.PlanGroupedGemm(
            gemms=layers.gemms.data_ptr(),
            first_tasks=layers.first_tasks.data_ptr(),
            num_experts=num_experts,
            tasks_per_row_block=layers.tasks_per_row_block,
            tokens_per_expert=array_ptr(counts, num_experts),
            mc=mc,
            x_address=x.data_ptr(),
            x_stride=x.stride(0),
            out_address=matrix_ptr(out, num_rows, layers[0].out_features),
            out_stride=out.stride(0),
        )
        self._launch(plan, num_tasks=1, keep_alive=(x, layers, counts, out))
        # An expert's first row opens a row block, and it takes mc more rows to open another.
        max_active_experts = min(num_experts, num_rows)
        max_row_blocks = max_active_experts + (num_rows - max_active_experts) // mc
        self._launch(
            experts.GroupedGemm(plan.gemms, plan.first_tasks, num_experts),
            num_tasks=max_row_blocks * layers.tasks_per_row_block,
            keep_alive=layers,
            scratch_floats=gemm.scratch_floats(in_features, mc),
        )

    def select_experts(self, router_logits: Tensor, routing: Routing, out: ExpertAssignment) -> None:
        num_tokens, num_experts = router_logits.shape
        top_k = out.topk_ids.shape[1]
        num_rows = num_tokens * top_k
        bias = routing.correction_bias
        select = experts.SelectExperts(
            logits=matrix_ptr(router_logits, num_tokens, num_experts),
            logits_stride=router_logits.stride(0),
            num_tokens=num_tokens,
            num_experts=num_experts,
            top_k=top_k,
            is_sigmoid=routing.is_sigmoid,
            num_groups=routing.num_groups,
            topk_groups=routing.topk_groups,
            renormalize=routing.renormalize,
            has_correction_bias=bias is not None,
            correction_bias=0 if bias is None else array_ptr(bias, num_experts, self.dtype),
            expert_scales=array_ptr(routing.expert_scales, num_experts, self.dtype),
            topk_ids=array_ptr(out.topk_ids.view(-1), num_rows),
            topk_weights=array_ptr(out.topk_weights.view(-1), num_rows, self.dtype),
        )
        self._launch(
            select,
            num_tasks=cdiv(num_tokens, per_token.TOKENS_PER_TASK),
            keep_alive=(router_logits, routing, out),
            scratch_floats=experts.select_scratch_floats(num_experts),
        )
        sort = experts.SortByExpert(
            topk_ids=select.topk_ids,
            num_rows=num_rows,
            top_k=top_k,
            num_experts=num_experts,
            topk_rows=array_ptr(out.topk_rows.view(-1), num_rows),
            token_indices=array_ptr(out.token_indices, num_rows),
            tokens_per_expert=array_ptr(out.tokens_per_expert, num_experts),
        )
        self._launch(sort, num_tasks=1, keep_alive=out)

    def sum_experts(
        self, rows: Tensor, assignment: ExpertAssignment, out: Tensor, *, add: bool = False
    ) -> None:
        num_tokens, width = out.shape
        top_k = assignment.topk_rows.shape[1]
        num_rows = num_tokens * top_k
        operation = experts.SumExperts(
            rows=matrix_ptr(rows, num_rows, width),
            row_stride=rows.stride(0),
            topk_rows=array_ptr(assignment.topk_rows.view(-1), num_rows),
            topk_weights=array_ptr(assignment.topk_weights.view(-1), num_rows, self.dtype),
            num_tokens=num_tokens,
            top_k=top_k,
            width=width,
            add=add,
            out=matrix_ptr(out, num_tokens, width),
            out_stride=out.stride(0),
        )
        num_tasks = cdiv(num_tokens, per_token.TOKENS_PER_TASK)
        self._launch(operation, num_tasks, keep_alive=(rows, assignment, out))

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        num_tokens = x.shape[0]
        head_size = layer.weight.shape[0]
        num_heads = x.shape[1] // head_size
        operation = per_token.Normalization(
            x=matrix_ptr(x, num_tokens, num_heads * head_size),
            x_stride=x.stride(0),
            num_tokens=num_tokens,
            num_heads=num_heads,
            head_size=head_size,
            weight=array_ptr(layer.weight, head_size, self.dtype),
            bias=0 if layer.bias is None else array_ptr(layer.bias, head_size, self.dtype),
            is_layer_norm=layer.bias is not None,
            eps=scalar(layer.eps).data_ptr(),
            add=add,
            out=matrix_ptr(out, num_tokens, num_heads * head_size),
            out_stride=out.stride(0),
        )
        num_tasks = cdiv(num_tokens, per_token.TOKENS_PER_TASK)
        self._launch(operation, num_tasks, keep_alive=(x, layer, out))

    def embedding(self, token_ids: Tensor, layer: Linear, out: Tensor) -> None:
        assert isinstance(layer, packing.PackedLinear)
        num_tokens = len(token_ids)
        if not all(0 <= token_id < layer.out_features for token_id in token_ids.tolist()):
            raise IndexError(f"a token id is outside the vocabulary of {layer.out_features}")
        operation = embedding.Embedding(
            weight=layer.weight.data_ptr(),
            weight_format=layer.weight_format,
            panel_offsets=layer.panel_offsets.data_ptr(),
            base_exponent=layer.base_exponent,
            token_ids=array_ptr(token_ids, num_tokens),
            num_tokens=num_tokens,
            width=layer.in_features,
            out=matrix_ptr(out, num_tokens, layer.in_features),
            out_stride=out.stride(0),
        )
        self._launch(
            operation,
            num_tasks=cdiv(num_tokens, embedding.TOKENS_PER_TASK),
            keep_alive=(token_ids, layer, out),
            scratch_floats=embedding.scratch_floats(layer.in_features),
        )

    def index_select(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        num_tokens, width = out.shape
        operation = per_token.IndexSelect(
            x=matrix_ptr(x, x.shape[0], width),
            x_stride=x.stride(0),
            indices=array_ptr(indices, num_tokens),
            num_tokens=num_tokens,
            width=width,
            out=matrix_ptr(out, num_tokens, width),
            out_stride=out.stride(0),
        )
        num_tasks = cdiv(num_tokens, per_token.TOKENS_PER_TASK)
        self._launch(operation, num_tasks, keep_alive=(x, indices, out))

    def add(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        self._elementwise(elementwise.ADD, x, y, out)

    def multiply(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        self._elementwise(elementwise.MULTIPLY, x, y, out)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        self._elementwise(elementwise.SIGMOID_GATE, x, gate, out)

    def gelu_tanh_gate(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        self._elementwise(elementwise.GELU_TANH_GATE, x, gate, out)

    def scale(self, x: Tensor, factor: float, out: Tensor) -> None:
        self._elementwise(elementwise.SCALE, x, x, out, factor)

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        self._elementwise(elementwise.CLAMP, x, x, out, low, high)

    def soft_cap(self, x: Tensor, cap: float, out: Tensor) -> None:
        self._elementwise(elementwise.SOFT_CAP, x, x, out, cap)

    def rotary_embedding(
        self,
        x: Tensor,
        positions: Tensor,
        cos_sin_cache: Tensor,
        head_size: int | None = None,
        *,
        is_neox_style: bool = True,
    ) -> None:
        num_tokens, width = x.shape
        rotary_dim = cos_sin_cache.shape[1]
        head_size = head_size or rotary_dim
        if width % head_size or rotary_dim > head_size:
            raise ValueError(f"cannot rotate {rotary_dim} elements of each {head_size} in rows of {width}")
        operation = per_token.RotaryEmbedding(
            x=matrix_ptr(x, num_tokens, width),
            x_stride=x.stride(0),
            num_tokens=num_tokens,
            width=width,
            positions=array_ptr(positions, num_tokens),
            cos_sin_cache=array_ptr(cos_sin_cache.view(-1), cos_sin_cache.numel(), self.dtype),
            head_size=head_size,
            rotary_dim=rotary_dim,
            is_neox_style=is_neox_style,
        )
        num_tasks = cdiv(num_tokens, per_token.TOKENS_PER_TASK)
        self._launch(operation, num_tasks, keep_alive=(x, positions, cos_sin_cache))

    def write_kv_cache(
        self, keys: Tensor, values: Tensor | None, slot_mapping: Tensor, cache: LayerKVCache
    ) -> None:
        num_tokens = keys.shape[0]
        num_kv_heads = cache.spec.num_kv_heads
        head_size = cache.spec.head_size
        if values is None:
            # MLA has no values, and the kernel does not read this operand.
            values = keys
        operation = kv_cache.KVCacheWrite(
            keys=matrix_ptr(keys, num_tokens, num_kv_heads * head_size),
            key_stride=keys.stride(0),
            values=matrix_ptr(values, num_tokens, num_kv_heads * head_size),
            value_stride=values.stride(0),
            slot_mapping=array_ptr(slot_mapping, num_tokens),
            num_tokens=num_tokens,
            **self._kv_cache_operands(cache),
        )
        num_tasks = num_kv_heads * cdiv(num_tokens, BLOCK_SIZE)
        self._launch(operation, num_tasks, keep_alive=(keys, values, slot_mapping, cache))

    def prepare_attention(self, attn_metadata: AttentionMetadata) -> AttentionMetadata:
        return attn_metadata

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: AttentionMetadata,
        out: Tensor,
        scale: float | None = None,
    ) -> None:
        num_tokens = queries.shape[0]
        num_kv_heads = cache.spec.num_kv_heads
        head_size = cache.spec.head_size
        value_size = cache.spec.latent_size or head_size
        num_queries_per_kv = queries.shape[1] // (num_kv_heads * head_size)
        num_heads = num_queries_per_kv * num_kv_heads
        kv_starts = attn_metadata.kv_starts
        block_tables = attn_metadata.block_tables
        num_seqs, max_num_blocks = block_tables.shape

        is_masked = attn_metadata.is_causal or attn_metadata.sliding_window or kv_starts is not None
        if is_masked and self._head_layout(cache.spec).is_integer:
            raise ValueError(f"an {cache.spec.dtype} cache serves only attention to whole sequences")

        num_threads = self._full_pool.num_threads
        queries_per_task = attention.queries_per_task(
            num_tokens, num_kv_heads, num_queries_per_kv, num_threads
        )
        operation = attention.Attention(
            queries=matrix_ptr(queries, num_tokens, num_heads * head_size),
            query_stride=queries.stride(0),
            num_tokens=num_tokens,
            queries_per_task=queries_per_task,
            num_queries_per_kv=num_queries_per_kv,
            **self._kv_cache_operands(cache),
            seq_indices=array_ptr(attn_metadata.seq_indices, num_tokens),
            kv_lens=array_ptr(attn_metadata.kv_lens, num_tokens),
            kv_starts=0 if kv_starts is None else array_ptr(kv_starts, num_tokens),
            has_kv_starts=kv_starts is not None,
            sliding_window=attn_metadata.sliding_window,
            scale=scalar(scale or head_size**-0.5).data_ptr(),
            block_tables=matrix_ptr(block_tables, num_seqs, max_num_blocks, torch.int64),
            block_table_stride=block_tables.stride(0),
            out=matrix_ptr(out, num_tokens, num_heads * value_size),
            out_stride=out.stride(0),
        )
        self._launch(
            operation,
            num_tasks=num_kv_heads * cdiv(num_tokens * num_queries_per_kv, queries_per_task),
            keep_alive=(queries, cache, attn_metadata, out),
            scratch_floats=attention.scratch_floats(queries_per_task, head_size),
        )

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: PagedState, attn_metadata: AttentionMetadata, out: Tensor
    ) -> None:
        num_tokens = len(attn_metadata.seq_indices)
        kernel_size, num_channels = weight.shape
        operation = delta_net.CausalConv1d(
            x=matrix_ptr(x, num_tokens, num_channels),
            x_stride=x.stride(0),
            num_channels=num_channels,
            weight=array_ptr(weight.view(-1), weight.numel(), self.dtype),
            kernel_size=kernel_size,
            out=matrix_ptr(out, num_tokens, num_channels),
            out_stride=out.stride(0),
            **paged_state_operands(state, attn_metadata, (kernel_size - 1) * num_channels),
        )
        num_slices = cdiv(num_channels, delta_net.CHANNELS_PER_TASK)
        self._launch(
            operation,
            num_tasks=num_slices * cdiv(num_tokens, operation.tokens_per_task),
            keep_alive=(x, weight, state, attn_metadata, out),
            scratch_floats=delta_net.conv_scratch_floats(kernel_size),
        )

    def gated_delta_rule(
        self,
        qkv: Tensor,
        ba: Tensor,
        z: Tensor,
        layer: GatedDeltaRule,
        state: PagedState,
        attn_metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        num_tokens = len(attn_metadata.seq_indices)
        num_heads, key_head_dim, value_head_dim = layer.state_shape
        value_size = num_heads * value_head_dim
        operation = delta_net.DeltaRule(
            qkv=matrix_ptr(qkv, num_tokens, 2 * layer.num_key_heads * key_head_dim + value_size),
            qkv_stride=qkv.stride(0),
            ba=matrix_ptr(ba, num_tokens, 2 * num_heads),
            ba_stride=ba.stride(0),
            z=matrix_ptr(z, num_tokens, value_size),
            z_stride=z.stride(0),
            num_key_heads=layer.num_key_heads,
            num_value_heads=num_heads,
            key_head_dim=key_head_dim,
            value_head_dim=value_head_dim,
            decay_rates=array_ptr(layer.decay_rates, num_heads, self.dtype),
            dt_bias=array_ptr(layer.dt_bias, num_heads, self.dtype),
            norm_weight=array_ptr(layer.norm.weight, value_head_dim, self.dtype),
            norm_eps=scalar(layer.norm.eps).data_ptr(),
            out=matrix_ptr(out, num_tokens, value_size),
            out_stride=out.stride(0),
            **paged_state_operands(state, attn_metadata, key_head_dim * value_size),
        )
        self._launch(
            operation,
            num_tasks=num_heads * cdiv(num_tokens, operation.tokens_per_task),
            keep_alive=(qkv, ba, z, layer, state, attn_metadata, out),
            scratch_floats=delta_net.delta_rule_scratch_floats(key_head_dim, num_tokens),
        )

    def call_eagerly(self, work: Callable[[], None]) -> None:
        if self._captured is None:
            work()
        else:
            self._captured += [work, CommandBuffer()]

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        captured: list[Any] = [CommandBuffer()]
        self._captured = captured
        try:
            launch()
        finally:
            self._captured = None
        for step in captured:
            if isinstance(step, CommandBuffer):
                step.finalize()

        def replay() -> None:
            for step in captured:
                if isinstance(step, CommandBuffer):
                    self._active_pool.run(step)
                else:
                    step()

        return replay

    def _head_layout(self, spec: KVCacheSpec) -> kv_cache.HeadLayout:
        dtype = self.requested_dtype if spec.dtype == "auto" else spec.dtype
        return kv_cache.head_layout(dtype, spec.head_size, has_values=not spec.latent_size)

    def _kv_cache_operands(self, cache: LayerKVCache) -> dict[str, int]:
        """Returns the fields that describe a cache, which `KVCacheWrite` and `Attention` have in common."""
        layout = self._head_layout(cache.spec)
        element_size = layout.element_type.itemsize
        return {
            "head_size": cache.spec.head_size,
            "latent_size": cache.spec.latent_size,
            "cache_address": cache.keys.data_ptr(),
            "cache_format": layout.cache_format,
            "block_stride_bytes": cache.keys.stride(0) * element_size,
            "head_stride_bytes": layout.num_bytes,
            "values_offset": layout.key_numel * element_size if layout.value_numel else 0,
            "scales_offset": layout.scales_offset,
        }

    def _gemm_inputs(
        self,
        x: Tensor,
        layer: packing.PackedLinear,
        all_experts: gemm_tasks.PackedExperts | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """Checks the inputs of a layer, or of all experts like it. Returns them as the GEMM reads them."""
        num_tokens = x.shape[0]
        address = matrix_ptr(x, num_tokens, layer.in_features)
        num_tasks = cdiv(num_tokens, per_token.TOKENS_PER_TASK)
        if layer.has_bfloat16_inputs:
            rounded = self._rounded_inputs.view(num_tokens, padded_stride(cdiv(layer.in_features, 2)))
            rounding = bfloat16_inputs.RoundInputs(
                address, x.stride(0), num_tokens, layer.in_features, rounded.data_ptr(), rounded.stride(0)
            )
            self._launch(rounding, num_tasks, keep_alive=(x, rounded))
            return rounded
        if not layer.is_integer:
            return x
        row_floats = cdiv(layer.in_features, GROUP_SIZE) * quantize_inputs.RECORD_FLOATS
        records = self._rounded_inputs.view(num_tokens, row_floats)
        operation = quantize_inputs.QuantizeInputs(
            x=address,
            x_stride=x.stride(0),
            num_tokens=num_tokens,
            width=layer.in_features,
            rotate=layer.is_rotated,
            input_scales=all_experts.input_scales.data_ptr() if all_experts else layer.input_scales_address,
            num_experts=len(all_experts or ()),
            tokens_per_expert=0 if counts is None else array_ptr(counts, len(all_experts or ())),
            records=records.data_ptr(),
            records_stride=records.stride(0),
        )
        self._launch(operation, num_tasks, keep_alive=(x, records), scratch_floats=GROUP_SIZE)
        return records

    def _elementwise(
        self,
        function: int,
        x: Tensor,
        y: Tensor,
        out: Tensor,
        first_constant: float = 0.0,
        second_constant: float = 0.0,
    ) -> None:
        num_tokens, width = x.shape
        operation = elementwise.Elementwise(
            function=function,
            x=matrix_ptr(x, num_tokens, width),
            x_stride=x.stride(0),
            y=matrix_ptr(y, num_tokens, width),
            y_stride=y.stride(0),
            first_constant=scalar(first_constant).data_ptr(),
            second_constant=scalar(second_constant).data_ptr(),
            num_tokens=num_tokens,
            width=width,
            out=matrix_ptr(out, num_tokens, width),
            out_stride=out.stride(0),
        )
        num_tasks = cdiv(num_tokens, per_token.TOKENS_PER_TASK)
        self._launch(operation, num_tasks, keep_alive=(x, y, out))

    def _launch(self, operation: Operation, num_tasks: int, keep_alive: Any, scratch_floats: int = 0) -> None:
        """Runs an operation now, or records it during `capture`."""
        if self._captured is not None:
            self._captured[-1].append(operation, num_tasks, keep_alive, scratch_floats)
        else:
            self._run(operation, num_tasks, scratch_floats)

    def _run(self, operation: Operation, num_tasks: int, scratch_floats: int) -> None:
        commands = CommandBuffer()
        commands.append(operation, num_tasks, None, scratch_floats)
        commands.finalize()
        self._active_pool.run(commands)

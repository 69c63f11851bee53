"""Continuous batching with chunked prefill, under one token budget.

As in vLLM, a request has tokens, some of them computed, and each step computes as many more as the budget
allows. Decodes come first, and prefills take what is left. When blocks run out, a request is preempted, and
is later recomputed. `policy.py` decides whose prefill is next, and who is preempted.

A step is `schedule`, the model's forward pass, and `update_from_output`.
"""

from collections.abc import Mapping, Sequence

from triptych.core.errors import invalid
from triptych.core.kv_cache_spec import CrossAttentionGroup, SlidingWindowGroup
from triptych.core.sampling import FinishReason
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.embedding_manager import EmbeddingManager
from triptych.decoder.scheduling.kv_cache_manager import KVCacheManager, PrefixHit
from triptych.decoder.scheduling.output import ScheduledRequest, SchedulerOutput, TokenOutput
from triptych.decoder.scheduling.policy import FairPolicy
from triptych.decoder.scheduling.request import EngineRequest, OutputKind
from triptych.decoder.scheduling.speculator import Speculator


class Scheduler:
    """Decides which tokens each step computes.

    Every request is in one of three places: `running`, in the policy's queue, waiting for blocks and budget,
    or in the embedding manager, waiting for its media embeddings.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.kv_cache_manager = KVCacheManager(config)
        self.embedding_manager = EmbeddingManager(config.max_embedding_tokens)
        self.policy = FairPolicy(config)
        self.speculator = None
        if config.speculation:
            self.speculator = Speculator(config.speculation, config.step_overhead_tokens)
        self.requests: dict[int, EngineRequest] = {}
        self.running: list[EngineRequest] = []
        self.num_preemptions = 0
        self._preempted_ids: list[int] = []
        self._has_cross_attention = any(
            isinstance(group, CrossAttentionGroup) for group in config.kv_cache_groups
        )
        self._has_sliding_window = any(
            isinstance(group, SlidingWindowGroup) for group in config.kv_cache_groups
        )

    def add_request(self, request: EngineRequest) -> None:
        """Queues a request. Raises InvalidRequest, and changes nothing, if it could not run even alone."""
        self._check_length(request)
        self.requests[request.request_id] = request
        self.policy.add_request(request)
        self._enqueue(request)

    def remove_request(self, request_id: int) -> None:
        """Frees all that a finished or aborted request holds. An unknown id is ignored."""
        request = self.requests.pop(request_id, None)
        if not request:
            return
        self.embedding_manager.free(request)
        self.policy.remove_request(request)
        if self.speculator:
            self.speculator.remove_request(request_id)
        if request in self.running:
            self._stop_running(request)

    def on_embeddings(self, request_id: int, span_index: int) -> None:
        """Notes that the embeddings of a span in `SchedulerOutput.spans_to_fetch` have arrived."""
        request = self.requests[request_id]
        if self.embedding_manager.mark_received(request, span_index):
            self._enqueue(request)

    def on_streamed_embeddings(self, request_id: int, num_tokens: int) -> None:
        """Notes that a streaming prompt's audio embeddings have arrived for `num_tokens` more positions."""
        request = self.requests[request_id]
        if not request.num_streamed_tokens:
            self.on_embeddings(request_id, span_index=0)
        request.num_streamed_tokens += num_tokens

    def schedule(self, max_prefill_tokens: int | None = None) -> SchedulerOutput:
        """Plans the next step.

        If `max_prefill_tokens` is given, the token budget is at most `len(running) + max_prefill_tokens`.
        """
        token_budget = self.config.max_num_batched_tokens
        if max_prefill_tokens is not None:
            token_budget = min(token_budget, len(self.running) + max_prefill_tokens)

        while (split := self._allocate_running()) is None:
            self.preempt(self.policy.victim(self.running))
        decodes, prefills = split
        scheduled = self._schedule_decodes(self.policy.limit_decodes(decodes), token_budget)
        token_budget -= sum([len(chunk.token_ids) for chunk in scheduled])
        scheduled += self._schedule_prefills(prefills, token_budget)
        if self._preempted_ids:
            # An admission may have preempted a request that was scheduled already.
            scheduled = [chunk for chunk in scheduled if chunk.request_id not in self._preempted_ids]

        output = SchedulerOutput(scheduled, self.embedding_manager.take_spans_to_fetch(), self._preempted_ids)
        self._preempted_ids = []
        if scheduled:
            output.block_copies = self.kv_cache_manager.take_block_copies()
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, sampled_token_ids: Mapping[int, Sequence[int]]
    ) -> list[TokenOutput]:
        """Records a step's results, and returns the outputs for the requests' callers.

        `sampled_token_ids` maps a request id to the draft tokens that were accepted and one token more.
        """
        outputs = []
        for chunk in scheduler_output.scheduled:
            request = self.requests.get(chunk.request_id)
            if not request:
                continue  # It was aborted during the step.
            is_first = not request.has_sampled
            new_token_ids: list[int] = []
            request.num_computed_tokens = chunk.end
            if request.remaining_cost:
                self.policy.on_prefilled(request, len(chunk.token_ids))
            if OutputKind.SAMPLE in chunk.outputs:
                new_token_ids = self._append_tokens(request, sampled_token_ids[request.request_id])
                # This takes back the positions of rejected draft tokens.
                request.num_computed_tokens = request.num_tokens - 1
                if self.speculator and chunk.num_draft_tokens:
                    self.speculator.stats.observe_draft(chunk.num_draft_tokens, len(new_token_ids) - 1)
                if request.prompt.spans and not request.prompt.is_streaming:
                    self.embedding_manager.free(request)
            self.kv_cache_manager.cache_full_blocks(request, chunk.start)
            if self._has_sliding_window:
                self.kv_cache_manager.free_blocks_outside_window(request)

            finish_reason = self._finish_reason(request, new_token_ids)
            if finish_reason:
                self.remove_request(request.request_id)
            if new_token_ids or finish_reason:
                num_cached_tokens = request.num_cached_tokens or 0
                outputs.append(
                    TokenOutput(request.request_id, new_token_ids, is_first, num_cached_tokens, finish_reason)
                )
        return outputs

    def preempt(self, request: EngineRequest) -> None:
        """Frees a running request's blocks, and queues it again."""
        self._stop_running(request)
        self._enqueue(request)
        self.num_preemptions += 1
        self._preempted_ids.append(request.request_id)

    def _check_length(self, request: EngineRequest) -> None:
        """Raises InvalidRequest if the prompt leaves no room for a token in the context or the KV cache."""
        max_prompt_len = self.config.max_request_len - 1
        is_context_limit = self.config.max_request_len == self.config.max_model_len
        limit = (
            f"{'--max-model-len' if is_context_limit else '--kv-cache-memory-bytes'} allows {max_prompt_len}"
        )
        if request.prompt.is_streaming and request.prompt.spans[0].length > max_prompt_len:
            segment_len = request.prompt.spans[0].length
            raise invalid("audio", f"--max-segment-seconds makes {segment_len} tokens, but {limit}")
        if request.num_tokens > max_prompt_len:
            problem = f"the prompt has {request.num_tokens} tokens, but {limit}"
            # Only the images whose tokens form a grid are kept at their own resolution.
            if num_image_tokens := sum(span.length for span in request.prompt.spans if span.grid_width):
                problem += f"; its images take {num_image_tokens}, "
                problem += "and fewer with a lower max_pixels in mm_processor_kwargs"
            raise invalid("messages", problem)

    def _enqueue(self, request: EngineRequest) -> None:
        """Puts a request in the waiting queue, or in the embedding manager if it lacks embeddings."""
        hit = self.kv_cache_manager.find_prefix_hit(request)
        if not self._defer_if_missing_embeddings(request, hit):
            self.policy.enqueue(request, request.num_tokens - hit.num_tokens)

    def _defer_if_missing_embeddings(self, request: EngineRequest, hit: PrefixHit) -> bool:
        """Hands the request to the embedding manager if it lacks the embeddings of a span after `hit`."""
        span_indices = request.spans_needed_from(hit.num_tokens)
        if self.embedding_manager.has_embeddings(request, span_indices):
            return False
        self.embedding_manager.wait_for(request, span_indices)
        return True

    def _allocate_running(self) -> tuple[list[EngineRequest], list[EngineRequest]] | None:
        """Gives the running requests' tokens their slots, or returns None if the blocks run out.

        Returns the decodes, which have one token to compute, and the prefills, which have more.
        """
        decodes = []
        prefills = []
        for request in self.running:
            if request.num_streamed_tokens and request.num_computed_tokens == request.num_available_tokens:
                continue  # It waits for streamed audio.
            num_tokens = request.num_tokens
            if not self.kv_cache_manager.append_slots(request, num_tokens):
                return None
            if request.num_computed_tokens == num_tokens - 1:
                decodes.append(request)
            else:
                prefills.append(request)
        return decodes, prefills

    def _schedule_decodes(self, decodes: list[EngineRequest], token_budget: int) -> list[ScheduledRequest]:
        # Each draft token takes a row of logits, and every request that may run needs one first.
        num_requests = min(len(self.running) + len(self.policy.waiting), self.config.max_num_seqs)
        draft_budget = min(token_budget, self.config.max_num_logits) - num_requests
        if self.speculator:
            self.speculator.propose(decodes, draft_budget)
        scheduled = []
        for request in decodes[:token_budget]:
            chunk = self._next_chunk(request, token_budget=1)
            if request.draft_token_ids:
                draft_budget -= self._add_draft_tokens(request, chunk, draft_budget)
            scheduled.append(chunk)
        return scheduled

    def _schedule_prefills(self, prefills: list[EngineRequest], token_budget: int) -> list[ScheduledRequest]:
        """Spends the budget on running prefills and on waiting requests, in the policy's order."""
        scheduled = []
        about_to_save: list[EngineRequest] = []
        # After a preemption nothing is admitted: the freed blocks are for the requests still running.
        can_admit = not self._preempted_ids
        while token_budget > 0:
            request = self.policy.next_prefill(prefills, self.running, can_admit)
            if not request:
                break
            is_new = request not in prefills
            if is_new and any(self.policy.next_block_is_shared(each, request) for each in about_to_save):
                # A step from now it can resume from that prefill's state, or learn where the two diverge.
                can_admit = False
                continue
            if is_new:
                was_admitted = self._admit(request)
                # A request that lacks blocks stays in the queue, and those behind it must not take them.
                can_admit = not self._preempted_ids and request not in self.policy.waiting
                prefills = [each for each in prefills if each.request_id not in self._preempted_ids]
                if not was_admitted:
                    continue
            else:
                prefills.remove(request)

            token_budget = min(token_budget, self.policy.max_chunk_tokens(request))
            chunk = self._next_chunk(request, token_budget)
            scheduled.append(chunk)
            token_budget -= len(chunk.token_ids)
            if chunk.end in request.save_positions:
                about_to_save.append(request)
            if is_new and self._has_cross_attention:
                # Writing a request's cross-attention cache is a step's worth of work by itself.
                chunk.writes_cross_cache = True
                break
        return scheduled

    def _admit(self, request: EngineRequest) -> bool:
        """Moves a waiting request to `running`, if it can get a place and blocks for all its tokens."""
        while True:
            if len(self.running) < self.config.max_num_seqs:
                hit = self.kv_cache_manager.find_prefix_hit(request)
                if self._defer_if_missing_embeddings(request, hit):
                    # Cached blocks that covered one of its spans were evicted while it waited.
                    self.policy.waiting.remove(request)
                    return False
                if self.kv_cache_manager.allocate(request, hit):
                    break
            victim = self.policy.victim_for(request, self.running)
            if not victim:
                return False
            self.preempt(victim)

        request.num_computed_tokens = hit.num_tokens
        if request.num_cached_tokens is None:
            request.num_cached_tokens = hit.num_tokens
        self.policy.on_admitted(request)
        self.running.append(request)
        return True

    def _next_chunk(self, request: EngineRequest, token_budget: int) -> ScheduledRequest:
        """Schedules as many of the request's uncomputed tokens as the budget allows."""
        start = request.num_computed_tokens
        end = min(start + token_budget, request.num_available_tokens)
        if request.save_positions:
            end = next((position for position in request.save_positions if start < position < end), end)
        if split_span := request.bidirectional_span_at(end):
            # Its first token attends to its last, so the chunk overruns the budget to take it whole.
            end = split_span.stop

        outputs = {}
        if end == request.num_tokens and request.sampling_params.max_tokens:
            outputs[OutputKind.SAMPLE] = range(end - 1, end)
        if request.prompt_output and not request.has_sampled:
            wanted = request.prompt_output.positions
            if positions := range(max(wanted.start, start), min(wanted.stop, end)):
                outputs[request.prompt_output.kind] = positions

        block_tables = self.kv_cache_manager.block_tables[request.request_id]
        chunk = ScheduledRequest(
            request.request_id, start, request.token_ids[start:end], block_tables, outputs
        )
        if request.prompt.spans:
            chunk.bidirectional_spans = tuple(
                range(span.start, span.end)
                for span in request.prompt.spans
                if span.is_bidirectional and start <= span.start < end
            )
        return chunk

    def _add_draft_tokens(self, request: EngineRequest, chunk: ScheduledRequest, max_tokens: int) -> int:
        """Appends the request's draft to its chunk, as far as there is room. Returns how many tokens fit."""
        # Verifying the last draft token yields one token more, which must fit the request's length too.
        max_tokens = min(max_tokens, self._max_length(request) - request.num_tokens - 1)
        draft_token_ids = request.draft_token_ids[: max(max_tokens, 0)]
        if OutputKind.SAMPLE not in chunk.outputs or request.prompt.is_streaming:
            return 0
        # A rejected token could not be taken back from a recurrent state.
        if self.config.state_group_index is not None:
            return 0
        # A draft is not worth a preemption.
        if not self.kv_cache_manager.append_slots(request, request.num_tokens + len(draft_token_ids)):
            return 0
        chunk.token_ids += draft_token_ids
        chunk.num_draft_tokens = len(draft_token_ids)
        chunk.block_tables = self.kv_cache_manager.block_tables[request.request_id]
        chunk.outputs[OutputKind.SAMPLE] = range(request.num_tokens - 1, chunk.end)
        return len(draft_token_ids)

    def _append_tokens(self, request: EngineRequest, token_ids: Sequence[int]) -> list[int]:
        """Appends sampled tokens up to the first stop token, and returns those that it appended."""
        appended = []
        for token_id in token_ids:
            appended.append(token_id)
            if token_id in request.sampling_params.stop_token_ids:
                break
        request.token_ids += appended
        request.draft_token_ids = []
        return appended

    def _finish_reason(self, request: EngineRequest, new_token_ids: list[int]) -> FinishReason | None:
        if not new_token_ids:
            # Only a request that samples nothing gets all its tokens computed.
            return FinishReason.LENGTH if request.num_computed_tokens == request.num_tokens else None
        if new_token_ids[-1] in request.sampling_params.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if request.num_tokens == self._max_length(request) else None

    def _max_length(self, request: EngineRequest) -> int:
        """The number of tokens, prompt and output, at which the request is cut off."""
        asked_length = len(request.prompt.token_ids) + request.sampling_params.max_tokens
        return min(asked_length, self.config.max_request_len)

    def _stop_running(self, request: EngineRequest) -> None:
        self.running.remove(request)
        self.kv_cache_manager.free(request)
        request.num_computed_tokens = 0

"""Formats the log-probabilities of a prompt as vLLM's `prompt_logprobs`, for chat and for completions."""

from collections.abc import Iterator

from triptych.gateway.protocol import JsonObject
from triptych.v1.inference_pb2 import GenerateResponse


def format_prompt_logprobs(choice: GenerateResponse, num_top: int) -> Iterator[JsonObject | None]:
    """Yields None for the first token, and for each other its own entry and the likeliest, by token id."""
    for position in choice.prompt_logprobs:
        entries = {
            str(token.token_id): {
                "logprob": token.logprob,
                "rank": token.rank,
                "decoded_token": token.utf8.decode(errors="replace"),
            }
            for token in (position.chosen, *position.top[:num_top])
        }
        yield entries if position.chosen.rank else None

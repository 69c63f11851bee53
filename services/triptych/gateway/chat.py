"""The route /v1/chat/completions, and the format of its choices."""

from collections.abc import Iterable

from fastapi import APIRouter, Request, Response

from triptych.gateway.chat_request import ChatRequest
from triptych.gateway.choices import create_response
from triptych.gateway.generation import Generation
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.prompt_logprobs import format_prompt_logprobs
from triptych.gateway.protocol import (
    JsonObject,
)
from triptych.gateway.remote_models import get_remote_models
from triptych.v1.inference_pb2 import (
    GenerateResponse,
    TokenLogprob,
    TokenLogprobs,
    ToolCallDelta,
)

router = APIRouter(route_class=BoundedJsonRoute)


class ChatFormatter:
    """The `ChoiceFormatter` of /v1/chat/completions: a choice is a `message`, or a series of `delta`s."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        self._return_logprobs = bool(request.logprobs)
        self._return_reasoning = request.include_reasoning is not False
        self._num_prompt_logprobs = request.prompt_logprobs

    def format_prompt(self, first_choice: GenerateResponse) -> JsonObject:
        if self._num_prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": format_prompt_logprobs(first_choice, self._num_prompt_logprobs)}

    def format_choice(self, choice: GenerateResponse) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": choice.text, "refusal": None}
        message |= self._format_reasoning(choice)
        if choice.tool_calls:
            tool_calls = _format_tool_calls(choice.tool_calls)
            for tool_call in tool_calls:
                del tool_call["index"]
            message["content"] = choice.text or None
            message["tool_calls"] = tool_calls
        return {"message": message, "logprobs": _format_logprobs(choice) if self._return_logprobs else None}

    def format_first_delta(self, index: int) -> JsonObject:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def format_delta(self, delta: GenerateResponse) -> JsonObject:
        message = self._format_reasoning(delta)
        if delta.text:
            message["content"] = delta.text
        if delta.tool_calls:
            message["tool_calls"] = _format_tool_calls(delta.tool_calls)
        return {"delta": message, "logprobs": _format_logprobs(delta) if delta.logprobs else None}

    def _format_reasoning(self, response: GenerateResponse) -> JsonObject:
        """Returns any reasoning under both of vLLM's names, since clients read one or the other."""
        if not response.reasoning or not self._return_reasoning:
            return {}
        return dict.fromkeys(("reasoning", "reasoning_content"), response.reasoning)


def _format_tool_calls(deltas: Iterable[ToolCallDelta]) -> list[JsonObject]:
    """Joins tool call deltas into one entry per call: clients cannot merge two that come in one chunk."""
    tool_calls: dict[int, JsonObject] = {}
    for delta in deltas:
        if delta.index in tool_calls:
            tool_calls[delta.index]["function"]["arguments"] += delta.arguments
        elif delta.id:
            function = {"name": delta.name, "arguments": delta.arguments}
            tool_calls[delta.index] = {
                "index": delta.index,
                "id": delta.id,
                "type": "function",
                "function": function,
            }
        else:
            # An earlier chunk carried this call's id and name.
            tool_calls[delta.index] = {"index": delta.index, "function": {"arguments": delta.arguments}}
    return list(tool_calls.values())


def _format_logprobs(response: GenerateResponse) -> JsonObject:
    return {"content": map(_format_position, response.logprobs), "refusal": None}


def _format_position(logprobs: TokenLogprobs) -> JsonObject:
    return _format_token(logprobs.chosen) | {"top_logprobs": [_format_token(token) for token in logprobs.top]}


def _format_token(token: TokenLogprob) -> JsonObject:
    return {"token": token.utf8.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.utf8)}


@router.post("/v1/chat/completions")
async def create_chat_completion(request: ChatRequest, raw_request: Request) -> Response:
    """Generates the next assistant message of a conversation, which may hold media and documents."""
    model = get_remote_models(raw_request).find(request.model)
    generate_request = await run_by_size(request.to_proto)
    # FastAPI keeps the body until the response ends, and the messages may hold megabytes of base64.
    request.messages.clear()
    generation = Generation(model, [generate_request], request.param_names())
    return await create_response(generation, request, ChatFormatter(request))

"""How /v1/chat/completions spells a choice."""

from collections.abc import Iterable

from triptych.gateway.generation import Json
from triptych.v1.inference_pb2 import GenerateResponse, TokenLogprob, ToolCallDelta


class ChatDialect:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, with_logprobs: bool) -> None:
        self._with_logprobs = with_logprobs

    def whole(self, choice: GenerateResponse) -> Json:
        calls = [
            {key: value for key, value in call.items() if key != "index"}
            for call in _calls(choice.tool_calls)
        ]
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if calls:
            message |= {"content": choice.text or None, "tool_calls": calls}
        return {"message": message, "logprobs": _logprobs(choice) if self._with_logprobs else None}

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, piece: GenerateResponse) -> Json:
        delta = {"content": piece.text, "tool_calls": _calls(piece.tool_calls)}
        return {
            "delta": {key: value for key, value in delta.items() if value},
            "logprobs": _logprobs(piece) if piece.logprobs else None,
        }


def _calls(deltas: Iterable[ToolCallDelta]) -> list[Json]:
    """One entry for each call: clients cannot merge two pieces of a call that come in one chunk."""
    calls: dict[int, Json] = {}
    for delta in deltas:
        head = {"id": delta.id, "type": "function"} if delta.id else {}
        function = {"name": delta.name} if delta.id else {}
        call = calls.setdefault(
            delta.index, {"index": delta.index, **head, "function": function | {"arguments": ""}}
        )
        call["function"]["arguments"] += delta.arguments
    return list(calls.values())


def _logprobs(piece: GenerateResponse) -> Json:
    content = [_token(each.chosen) | {"top_logprobs": list(map(_token, each.top))} for each in piece.logprobs]
    return {"content": content, "refusal": None}


def _token(token: TokenLogprob) -> Json:
    return {"token": token.utf8.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.utf8)}

"""The parameters that Responses and Messages take under the names that they have in chat."""

from typing import Any, ClassVar

from triptych.gateway.chat_options import PromptOptions
from triptych.gateway.sampling_options import SamplingOptions
from triptych.v1.content_pb2 import ChatOptions
from triptych.v1.inference_pb2 import GenerateRequest


class DialectRequest(SamplingOptions, PromptOptions):
    """The model, sampling and prompt options of a request."""

    # Chat's parameters for which a dialect has its own spelling, or no place in its response.
    noop_values: ClassVar[dict[str, tuple[Any, ...]]] = SamplingOptions.noop_values | {
        "n": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        **dict.fromkeys(("max_completion_tokens", "n_predict", "prompt_logprobs"), ()),
        **dict.fromkeys(("response_format", "structured_outputs", "json_schema"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), ()),
    }

    def new_request(self, chat: ChatOptions, **sampling_values: Any) -> GenerateRequest:
        """Returns a gRPC request with these options and no messages."""
        return GenerateRequest(
            model=self.model or "",
            cache_salt=self.cache_salt or "",
            sampling=self.to_sampling_params(**sampling_values),
            chat=chat,
        )

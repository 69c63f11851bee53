"""The parameters that both dialects take under the same names, with those that vLLM adds to them."""

from triptych.gateway.protocol import Int32, Int64, JsonField, OpenAIBaseModel, Text, to_json_text
from triptych.v1.content_pb2 import ChatOptions
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams


class ExtraOptions(OpenAIBaseModel):
    """The model, sampling and processor options of a request."""

    model: Text | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    seed: Int64 | None = None
    cache_salt: Text | None = None
    chat_template_kwargs: JsonField | None = None
    mm_processor_kwargs: JsonField | None = None

    def new_request(
        self, max_tokens: int | None, *, thinks: bool | None, effort: str | None
    ) -> GenerateRequest:
        """Returns a gRPC request with these options and no messages. None leaves a choice to the model."""
        variables = {"enable_thinking": thinks, "reasoning_effort": effort}
        template_kwargs = {name: value for name, value in variables.items() if value is not None}
        return GenerateRequest(
            model=self.model or "",
            cache_salt=self.cache_salt or "",
            sampling=SamplingParams(
                max_tokens=max_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                seed=self.seed,
            ),
            chat=ChatOptions(
                chat_template_kwargs=to_json_text(
                    template_kwargs | (self.chat_template_kwargs or {}) or None
                ),
                mm_processor_kwargs=to_json_text(self.mm_processor_kwargs or None),
            ),
        )

"""`PoolingModel`, the parts of a served model that embed and score."""

from dataclasses import dataclass

from triptych.models.pooling import PoolerSpec
from triptych.tokenizer.chat.multimodal import MultiModalProcessor
from triptych.tokenizer.chat.prompt_builder import PromptBuilder
from triptych.tokenizer.pooling.text_tokenizer import TextTokenizer


@dataclass(frozen=True)
class PoolingModel:
    """An embedder or a reranker, as the tokenizer service holds it."""

    spec: PoolerSpec
    width: int
    """The number of values in an embedding."""
    text_tokenizer: TextTokenizer
    mm_processor: MultiModalProcessor
    prompt_builder: PromptBuilder | None
    """None for a model that runs in the encoder alone."""
    label_token_ids: tuple[int, ...]
    """The ids of `spec.labels`."""

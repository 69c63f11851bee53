"""`TextTower`, the base of the towers that turn each text into one vector."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.core.errors import invalid
from triptych.core.prompt import TokenizedText
from triptych.models.family import Family
from triptych.models.towers.interface import Tower, TowerInputs, TowerPass

_MIN_TEXT_COST = 16
"""The tokens that the shortest text counts for in a batch, since each takes a whole block of the cache."""


class TextTower(Tower):
    """A tower whose item is some packed texts, and whose output has a row for each.

    An item has `input_ids` and `token_type_ids` of [1, num_tokens], and `seq_lens` of [1, num_texts].
    """

    max_num_tokens: int

    def __init__(self, family: Family, max_tokens: int) -> None:
        self.input_specs = {}
        self._vocab_size = family.vocab_size
        self._context_length = family.context_length
        self._max_item_tokens = max_tokens
        self.max_num_tokens = max(max_tokens, self._context_length, _MIN_TEXT_COST)
        self.max_num_seqs = self.max_num_tokens // _MIN_TEXT_COST

    @abstractmethod
    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, seq_lens: list[int]
    ) -> Generator[None, None, Tensor]:
        """Returns [num_texts, width] for the packed [num_tokens] ids, which are on the CPU."""

    def make_items(self, texts: Sequence[TokenizedText]) -> Iterator[TowerInputs]:
        """Packs texts, in order, into items that each fit a batch."""
        group: list[TokenizedText] = []
        total_cost = 0
        for text in texts:
            cost = max(len(text.token_ids), _MIN_TEXT_COST)
            if group and total_cost + cost > self._max_item_tokens:
                yield _to_item(group)
                group = []
                total_cost = 0
            group.append(text)
            total_cost += cost
        if group:
            yield _to_item(group)

    def check_inputs(self, inputs: TowerInputs) -> None:
        seq_lens = inputs["seq_lens"].numpy()
        if seq_lens.min() < 1 or seq_lens.max() > self._context_length:
            raise invalid("texts", f"each must have from 1 to {self._context_length} tokens")
        input_ids = inputs["input_ids"].numpy()
        if input_ids.min() < 0 or input_ids.max() >= self._vocab_size:
            raise invalid("texts", f"a token is outside the vocabulary, which ends at {self._vocab_size - 1}")

    def seq_len(self, inputs: TowerInputs) -> int:
        return int(inputs["seq_lens"].numpy().clip(min=_MIN_TEXT_COST).sum())

    def dummy_inputs(self, *, largest: bool) -> TowerInputs:
        length = self._context_length if largest else 1
        num_texts = self.max_num_tokens // max(length, _MIN_TEXT_COST) if largest else 1
        return _to_item([TokenizedText([0] * length)] * num_texts)

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        joined = {name: torch.cat([item[name][0] for item in items]) for name in items[0]}
        outputs = yield from self.forward(
            joined["input_ids"], joined["token_type_ids"], joined["seq_lens"].tolist()
        )
        return list(outputs.float().split_with_sizes([item["seq_lens"].numel() for item in items]))


def _to_item(texts: Sequence[TokenizedText]) -> TowerInputs:
    input_ids = np.concatenate([np.array(text.token_ids, np.int64) for text in texts])
    seq_lens = np.array([len(text.token_ids) for text in texts])
    token_type_ids = np.zeros_like(input_ids)
    for text, end in zip(texts, seq_lens.cumsum(), strict=True):
        token_type_ids[end - text.second_segment_length : end] = 1
    arrays = {"input_ids": input_ids, "token_type_ids": token_type_ids, "seq_lens": seq_lens}
    return {name: torch.from_numpy(array[None]) for name, array in arrays.items()}

"""The encoder's work as plain calls, for tests that run no server."""

import numpy as np
import torch

from triptych.models.family import StreamingTowerSpec
from triptych.models.towers.interface import TowerStreamState, count_seqs, run_to_completion, slice_seqs


class InProcessEncoder:
    def __init__(self, family, kernels, max_streams=3, modality=None):
        [spec] = [family.modalities[modality].tower] if modality else family.towers
        if isinstance(spec, StreamingTowerSpec):
            self.tower = family.load_streaming_tower(spec, kernels, 2048, max_streams)
        else:
            self.tower = family.load_tower(spec, kernels, 2048)

    def encode(self, inputs):
        """The [num_tokens, hidden_size] embeddings of one item, given as named numpy arrays."""
        inputs = {name: torch.from_numpy(array) for name, array in inputs.items()}
        self.tower.check_inputs(inputs)
        batch_size = self.tower.max_num_seqs
        outputs = []
        for start in range(0, count_seqs(inputs), batch_size):
            outputs += run_to_completion(self.tower.encode([slice_seqs(inputs, start, batch_size)]))
        return torch.cat(outputs)

    def open_streams(self, count):
        """Starts this many new audio streams, numbered from 0."""
        self._streams = [TowerStreamState(index) for index in range(count)]

    def encode_streams(self, features_by_stream):
        """Encodes the next steps of several streams in one batch. Takes and returns a dict by stream."""
        indices = [index for index, steps in features_by_stream.items() if len(steps)]
        items = [{"input_features": torch.from_numpy(np.stack(features_by_stream[each]))} for each in indices]
        outputs = self.tower.encode(items, [self._streams[index] for index in indices])
        no_embeddings = dict.fromkeys(features_by_stream, outputs[0][:0])
        return no_embeddings | dict(zip(indices, outputs, strict=True))

"""The encoder's work as plain calls, for tests that run no server."""

import numpy as np
import torch

from triptych.models.family import StreamingTowerSpec
from triptych.models.towers.interface import TowerStreamState


class InProcessEncoder:
    def __init__(self, family, kernels, max_streams=3):
        [spec] = family.towers
        if isinstance(spec, StreamingTowerSpec):
            self.tower = family.load_streaming_tower(spec, kernels, 2048, max_streams)
        else:
            self.tower = family.load_tower(spec, kernels, 2048)

    def encode(self, inputs):
        """The [num_tokens, hidden_size] embeddings of one item, given as named numpy arrays."""
        [array] = inputs.values()
        batches = torch.from_numpy(array).split(self.tower.max_tiles)
        return torch.cat([self.tower.encode(each) for each in batches]).flatten(0, 1)

    def open_streams(self, count):
        """Starts this many new audio streams, numbered from 0."""
        self._streams = [TowerStreamState(slot) for slot in range(count)]

    def encode_streams(self, features_by_stream):
        """Encodes the next steps of several streams in one batch. Takes and returns a dict by stream."""
        owners = [index for index, steps in features_by_stream.items() for _ in steps]
        features = np.stack([step for steps in features_by_stream.values() for step in steps])
        output = self.tower.encode(torch.from_numpy(features), [self._streams[index] for index in owners])
        return {index: output[torch.tensor(owners) == index, 0] for index in features_by_stream}

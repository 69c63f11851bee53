"""Cuts a picture into tiles, and spells out their places in the prompt."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.processing import ImageLayout

_BORDER, _WHOLE_PICTURE = "<fake_token_around_image>", "<global-img>"
_OVERRIDABLE = ("size", "do_image_splitting")
_LONGEST_EDGE = 4096


class Idefics3Processor:
    image_token = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder, local_files_only=True)
        self.settings: Mapping[str, Any] = self._processor.to_dict()
        self._tile = self.settings["max_image_size"]["longest_edge"]
        self._tile_rows = checkpoint.read_json("processor_config.json").get("image_seq_len", 169)

    def options(self, overrides: Mapping[str, Any], low_detail: bool, pictures: int) -> Mapping[str, Any]:
        _check(overrides)
        if low_detail:
            return {"size": {"longest_edge": self._tile}, "do_image_splitting": True}
        return {name: overrides.get(name, self.settings[name]) for name in _OVERRIDABLE}

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout:
        rows, columns = self._grid(width, height, options)
        tile = self.image_token * self._tile_rows
        whole = f"{_BORDER}{_WHOLE_PICTURE}{tile}{_BORDER}"
        if rows * columns == 1:
            return ImageLayout(whole, self._tile_rows)
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return ImageLayout("\n".join([*lines, "", whole]), (rows * columns + 1) * self._tile_rows)

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]:
        output = self._processor([image], do_pad=False, **options)
        return np.stack(output["pixel_values"][0], dtype=np.float32)

    def _grid(self, width: int, height: int, options: Mapping[str, Any]) -> tuple[int, int]:
        """The processor's tiling, from the size alone, so that a cached picture is never resized."""
        if not options["do_image_splitting"]:
            return 1, 1
        if self.settings["do_resize"]:
            no_pixels = np.empty((0, height, width))
            height, width = get_resize_output_image_size(no_pixels, options["size"]["longest_edge"])
        aspect = width / height
        along = math.ceil(max(width, height) / self._tile)
        short_edge = along * self._tile / aspect if width >= height else along * self._tile * aspect
        across = max(math.ceil(int(short_edge) / self._tile), 1)
        return (across, along) if width >= height else (along, across)


def _check(overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        match name, value:
            case "do_image_splitting", bool():
                pass
            case "size", {"longest_edge": int(edge), **others} if 1 < edge <= _LONGEST_EDGE and not others:
                pass
            case _:
                raise ValueError(
                    f"cannot use {name[:40]}={value!r:.80}; this model takes "
                    f'{{"size": {{"longest_edge": 2 to {_LONGEST_EDGE}}}}} and '
                    '{"do_image_splitting": true or false}'
                )

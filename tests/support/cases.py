"""The parity case of each family that takes images. Tests run each in one process and through a server."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support import deepseek, fallback, families, gemma3, gemma4, glm_ocr, qwen3_5, qwen3_vl


@dataclass(frozen=True)
class Case:
    save: Callable
    """Writes a small random checkpoint to a folder, and returns the folder."""
    oracle: Callable
    """Makes a `families.Oracle` from that folder."""


CASES = {
    "aria": Case(families.save_aria, families.AriaOracle),
    "deepseek": Case(deepseek.save, deepseek.DeepseekOracle),
    "deepseek_sigmoid": Case(partial(deepseek.save, **deepseek.SIGMOID_ROUTING), deepseek.DeepseekOracle),
    "deepseek_tiny": Case(partial(deepseek.save, **deepseek.WITHOUT_MLA), deepseek.DeepseekOracle),
    "gemma3": Case(gemma3.save, gemma3.Gemma3Oracle),
    "gemma4_a4b": Case(gemma4.save_a4b, gemma4.Gemma4Oracle),
    "gemma4_e2b": Case(gemma4.save_e2b, gemma4.Gemma4Oracle),
    "gemma4_unified": Case(gemma4.save_unified, gemma4.Gemma4Oracle),
    "glm_ocr": Case(glm_ocr.save, glm_ocr.GlmOcrOracle),
    "internvl": Case(fallback.save_internvl, fallback.InternVLOracle),
    "llava": Case(fallback.save_llava, fallback.ProcessorOracle),
    "mistral3": Case(fallback.save_mistral3, fallback.Mistral3Oracle),
    "paddleocr_vl": Case(fallback.save_paddleocr_vl, fallback.PaddleOcrOracle),
    "qwen2": Case(partial(families.save_qwen, generation="2"), families.QwenOracle),
    "qwen2_5": Case(partial(families.save_qwen, generation="2_5"), families.QwenOracle),
    "qwen3_5": Case(qwen3_5.save, qwen3_vl.Qwen3VLOracle),
    "qwen3_5_moe": Case(partial(qwen3_5.save, model_type="qwen3_5_moe"), qwen3_vl.Qwen3VLOracle),
    "qwen3_vl": Case(qwen3_vl.save, qwen3_vl.Qwen3VLOracle),
    "qwen3_vl_moe": Case(qwen3_vl.save_moe, qwen3_vl.Qwen3VLOracle),
}


class Folders(dict):
    """The cases' checkpoints by name, each saved at its first use. Copy one before changing it."""

    def __init__(self, make_folder):
        self._make_folder = make_folder

    def __missing__(self, name):
        self[name] = CASES[name].save(self._make_folder(name))
        return self[name]

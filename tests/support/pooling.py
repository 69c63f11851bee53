"""Small random embedders and rerankers, and the stages that serve them joined by plain calls."""

import asyncio
import json
import string

import numpy as np
import tokenizers
import torch
import transformers

from support import families, qwen3_vl
from support.engines import Request
from support.in_process import Stages
from support.models import save_random
from triptych.client import _pooling
from triptych.decoder.scheduling.request import OutputKind, PromptOutput
from triptych.internal.v1.decoder_pb2 import GenerateResponse
from triptych.internal.v1.encoder_pb2 import EncodeResponse
from triptych.kernels.raw import from_torch
from triptych.models.towers.interface import run_to_completion
from triptych.rpc.tensors import to_chunk
from triptych.tokenizer.pooling_requests import PoolingRequests

TEXTS = [
    "a",
    "What is the capital of France?",
    "Ünïcode, 日本語 and emoji 🙂 a/b <i>x</i>",
    "  White   space\n\tand CAPITALS ",
    "the quick brown fox jumps over the lazy dog " * 4,
]
_LAYERS = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


class PoolingStages:
    """Serves Embed and Score in this process, with the arguments of `Client.embed` and `Client.score`."""

    def __init__(self, folder, kernels, **settings):
        self._stages = Stages(folder, kernels, **settings)
        self.family = self._stages.family
        tokenizer = self._stages.tokenizer
        self._requests = PoolingRequests(
            tokenizer.served, self._stages._settings, tokenizer.input_processor, self
        )
        self.towers = {
            name: self.family.load_tower(spec, kernels, 2048)
            for name, spec in self.family.towers_by_input.items()
        }

    def embed(self, inputs, dimensions=None, **options):
        vectors, _ = asyncio.run(self._requests.embed(_pooling.embed_request(inputs, dimensions, options)))
        return vectors

    def score(self, queries, documents, instruction="", **options):
        request = _pooling.score_request(queries, documents, instruction, options)
        return np.array(asyncio.run(self._requests.score(request)).scores)

    # The methods of `Pipeline`.

    async def encode_texts(self, texts, cache_salt):
        tower = self.towers["text"]
        outputs = [run_to_completion(tower.encode([item]))[0] for item in tower.make_items(texts)]
        return [(row.cpu().numpy().tobytes(), False) for row in torch.cat(outputs)]

    async def encode(self, item):
        yield EncodeResponse(embeddings=to_chunk(from_torch(self._stages.embeddings(item).cpu())))

    async def generate(self, request):
        positions = range(request.prompt.pooling.start, len(request.prompt.token_ids))
        pooled = Request(
            request.prompt, request.sampling, request.media, PromptOutput(OutputKind.POOL, positions)
        )
        [result] = self._stages.run([pooled])
        yield GenerateResponse(pooled=result.prompt_output)


def assert_same_directions(actual, expected):
    """Checks each row's cosine with its reference, and its length."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    norms = np.linalg.norm(actual, axis=1)
    expected_norms = np.linalg.norm(expected, axis=1)
    assert ((actual * expected).sum(axis=1) / norms / expected_norms).min() >= 0.99999
    np.testing.assert_allclose(norms, expected_norms, rtol=1e-3)


def save_modules(folder, pooling, *more):
    """Writes the files of sentence-transformers: a pooling config, and the names of any later modules."""
    names = ["Transformer", "Pooling", *more]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{name}" if index else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def _save_unigram_tokenizer(folder, max_length):
    """Saves a tokenizer like XLM-RoBERTa's, whose special tokens are among its pieces. Returns its size."""
    words = ["▁the", "▁quick", "▁brown", "▁fox", "▁jumps", "▁over", "▁lazy", "▁dog", "▁"]
    pieces = [(token, 0.0) for token in _SPECIAL_TOKENS]
    pieces += [(piece, -2.0) for piece in [*words, *string.ascii_letters, *string.punctuation]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=3))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL_TOKENS, strict=True))
    transformers.TokenizersBackend(
        tokenizer_object=tokenizer, model_max_length=max_length, **names
    ).save_pretrained(folder)
    return len(pieces)


def save_xlm_roberta(folder, model_class=transformers.XLMRobertaModel, **changes):
    vocab_size = _save_unigram_tokenizer(folder, 128)
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": 130, "type_vocab_size": 1}
    save_random(model_class, transformers.XLMRobertaConfig(**_LAYERS | sizes | changes), folder)
    return folder


def _character_tokenizer(model_type):
    """Returns a tokenizer of the published class, with a token for each character."""
    if model_type == "clip":
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokens = [*alphabet, *(f"{each}</w>" for each in alphabet), "<|startoftext|>", "<|endoftext|>"]
        return transformers.CLIPTokenizer(
            vocab={token: index for index, token in enumerate(tokens)}, merges=[]
        )
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters, *string.punctuation]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.Siglip2Tokenizer(vocab=vocab, merges=[], add_eos_token=True, padding_side="right")


def save_dual_encoder(folder, model_type):
    """Saves CLIP, SigLIP 2 of fixed resolution ("siglip") or its NaFlex variant ("siglip2")."""
    tokenizer = _character_tokenizer(model_type)
    tokenizer.save_pretrained(folder)
    text = _LAYERS | {"vocab_size": len(tokenizer), "max_position_embeddings": 200}
    text |= {name: getattr(tokenizer, name) for name in ("bos_token_id", "pad_token_id", "eos_token_id")}
    vision = (
        _LAYERS | {"patch_size": 8} | ({"num_patches": 16} if model_type == "siglip2" else {"image_size": 32})
    )
    processors = {
        "clip": lambda: transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
        ),
        "siglip": lambda: transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}, resample=2),
        "siglip2": lambda: transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=24),
    }
    processor = processors[model_type]()
    processor.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return save_random(transformers.AutoModel.from_config, config, folder).eval(), processor


def save_qwen3(folder, model_class, **changes):
    """Saves Qwen3 with a tokenizer that ends each text with a special token, like the published embedders."""
    families.save_tokenizer(folder, [], "")
    _append_end_token(folder)
    config = transformers.Qwen3Config(**families.TEXT | {"head_dim": 16, "pad_token_id": 0} | changes)
    return save_random(model_class, config, folder).eval()


def save_qwen3_vl(folder):
    qwen3_vl.save(folder)
    _append_end_token(folder)
    return folder


def _append_end_token(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [end]
    )
    tokenizer.save(str(folder / "tokenizer.json"))

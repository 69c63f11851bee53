"""The telling fields of each published size of each family, and its number of parameters.

A field that a row leaves out, or gives as `...`, falls back to a default. The comment above each group names
the public source of its fields. A count has a tied head once.
"""

from support.deepseek import SIGMOID_ROUTING, WITHOUT_MLA

_SIZE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)


def sizes(*values, **fields):
    """Names the layers, width, heads, KV heads, MLP width, vocabulary and context of a language model."""
    named = {name: value for name, value in zip(_SIZE_FIELDS, values, strict=True) if value is not ...}
    return named | fields


def llama(*values, theta, tied=False, **fields):
    common = {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_scaling": None, "tie_word_embeddings": tied}
    return common | sizes(*values, **fields) | ({"rope_theta": theta} if theta else {})


def llama3(*values, factor, **fields):
    scaling = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    eos = [128001, 128008, 128009]
    return llama(*values, 128256, 131072, theta=5e5, rope_scaling=scaling, eos_token_id=eos, **fields)


def mistral(*values, window=None, **fields):
    return llama(*values, model_type="mistral", sliding_window=window, **fields)


def qwen2(*values, window=131072, **fields):
    unused_window = {"use_sliding_window": False, "sliding_window": window, "max_window_layers": values[0]}
    return llama(*values, theta=1e6, **unused_window | {"model_type": "qwen2", "rms_norm_eps": 1e-6} | fields)


def qwen3(*values, **fields):
    return qwen2(*values, 151936, 40960, model_type="qwen3", head_dim=128, window=None, **fields)


def qwen3_moe(*values, expert_size):
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_size}
    return qwen3(*values, norm_topk_prob=True, **experts) | {"model_type": "qwen3_moe"}


def qwen_vl(generation, *values, vision, **fields):
    mrope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    if generation == "qwen2_vl":
        vision = {"hidden_size": values[1]} | vision
    else:
        vision = {"hidden_size": 1280, "out_hidden_size": values[1]} | vision
    return qwen2(
        *values, model_type=generation, window=32768, rope_scaling=mrope, vision_config=vision, **fields
    )


def qwen3_vl(*values, tied=False, has_small_tower=False, model_type="qwen3_vl", **fields):
    mrope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    text = sizes(*values, 151936, 262144, head_dim=128, rope_theta=5000000, rope_scaling=mrope, **fields)
    vision = {"model_type": model_type, "out_hidden_size": values[1]}
    if has_small_tower:
        vision |= {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
        vision |= {"deepstack_visual_indexes": [5, 11, 17]}
    parts = {"text_config": text, "vision_config": vision}
    return parts | {"model_type": model_type, "tie_word_embeddings": tied}


def qwen3_vl_moe(*values, expert_size):
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_size}
    return qwen3_vl(*values, model_type="qwen3_vl_moe", norm_topk_prob=True, mlp_only_layers=[], **experts)


def glm_ocr():
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 10000}
    text = sizes(16, 1536, 16, 8, 4608, 59392, 131072, head_dim=128, eos_token_id=[59246, 59253])
    text["rope_parameters"] = rope | {"partial_rotary_factor": 1.0}
    return {"model_type": "glm_ocr", "text_config": text, "vision_config": {"out_hidden_size": 1536}}


def siglip_400m(image_size):
    layers = {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "intermediate_size": 4304,
    }
    return layers | {"patch_size": 14, "image_size": image_size}


def gemma3_text(*values):
    unused = dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "rope_scaling"])
    return sizes(*values, 262144, 32768, model_type="gemma3_text", sliding_window=512, **unused)


def gemma3(*values, **fields):
    scaling = {"rope_type": "linear", "factor": 8.0}
    text = sizes(*values, ..., ..., sliding_window=1024, rope_scaling=scaling, **fields)
    vision = siglip_400m(896) | {"vision_use_head": False}
    return {"model_type": "gemma3", "text_config": text, "vision_config": vision}


def idefics3(text, vision, scale_factor, model_type="idefics3"):
    parts = {"text_config": text, "vision_config": vision}
    return parts | {"model_type": model_type, "scale_factor": scale_factor, "tie_word_embeddings": False}


SIGLIP_BASE = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16, "image_size": 512}


def deepseek_vl2(*values, experts, expert_size, **fields):
    language = sizes(*values, 4096, n_routed_experts=experts, moe_intermediate_size=expert_size)
    language |= {"n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1}
    language |= {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1}
    vision = {"layers": 27, "width": 1152, "patch_size": 14, "mlp_ratio": 3.7362}
    layout = {"tile_tag": "2D", "global_view_pos": "head"}
    return layout | {
        "model_type": "deepseek_vl_v2",
        "language_config": language | fields,
        "vision_config": vision,
    }


def whisper(layers, width, vocabulary=51865, mels=80, decoder_layers=None):
    config = {"model_type": "whisper", "d_model": width, "vocab_size": vocabulary, "num_mel_bins": mels}
    config |= {"max_source_positions": 1500, "max_target_positions": 448}
    for half, num_layers in (("encoder", layers), ("decoder", decoder_layers or layers)):
        config |= {
            f"{half}_layers": num_layers,
            f"{half}_attention_heads": width // 64,
            f"{half}_ffn_dim": 4 * width,
        }
    return config


def voxtral_realtime():
    rope = {"rope_theta": 1e6, "rope_type": "default"}
    common = {"rms_norm_eps": 1e-5, "rope_parameters": rope}
    text = sizes(
        26, 3072, 32, 8, 9216, 131072, 131072, head_dim=128, sliding_window=8192, tie_word_embeddings=True
    )
    audio = sizes(32, 1280, 32, 32, 5120, 131072, 1500, head_dim=64, sliding_window=750, num_mel_bins=128)
    return {"model_type": "voxtral_realtime", "text_config": text | common, "audio_config": audio | common}


def aria():
    text = sizes(28, 2560, 20, 20, 1664, 100352, ..., moe_num_experts=64, moe_topk=6)
    vision = siglip_400m(980) | {"model_type": "idefics3_vision"}
    return {"model_type": "aria", "text_config": text | {"model_type": "aria_text"}, "vision_config": vision}


SIGMOID = SIGMOID_ROUTING | {"n_group": 1, "topk_group": 1}
MLP_3420 = {"intermediate_size": 3420}
MLP_3456 = {"intermediate_size": 3456}

# fmt: off
PUBLISHED = {
    # The checkpoints' own config.json.
    "SmolLM2-135M": (llama(30, 576, 9, 3, 1536, 49152, 8192, theta=100000, tied=True), 134_515_008),
    "SmolLM2-360M": (llama(32, 960, 15, 5, 2560, 49152, 8192, theta=100000, tied=True), 361_821_120),
    "SmolVLM-256M": (
        idefics3(llama(30, 576, 9, 3, 1536, 49280, 8192, theta=100000), SIGLIP_BASE, 4), 256_484_928),
    "SmolVLM-500M": (
        idefics3(llama(32, 960, 15, 5, 2560, 49280, 8192, theta=100000), SIGLIP_BASE, 4), 507_482_304),
    "SmolVLM2-256M": (
        idefics3(llama(30, 576, 9, 3, 1536, 49280, 8192, theta=100000), SIGLIP_BASE, 4, "smolvlm"),
        256_484_928),
    "whisper-tiny": (whisper(4, 384), 37_760_640),
    "whisper-base": (whisper(6, 512), 72_593_920),
    "whisper-small": (whisper(12, 768), 241_734_912),

    # Copies of config.json in mlc-ai/mlc-llm (model_preset.py), which lowers Llama 2's context to 2,048.
    "SmolLM2-1.7B": (llama(24, 2048, 32, 32, 8192, 49152, 8192, theta=130000, tied=True), 1_711_376_384),
    "Llama-2-7B": (llama(32, 4096, 32, 32, 11008, 32000, 4096, theta=None), 6_738_415_616),
    "Llama-2-13B": (llama(40, 5120, 40, 40, 13824, 32000, 4096, theta=None), 13_015_864_320),
    "Llama-2-70B": (llama(80, 8192, 64, 8, 28672, 32000, 4096, theta=None), 68_976_648_192),
    "Llama-3.1-8B": (llama3(32, 4096, 32, 8, 14336, factor=8.0), 8_030_261_248),
    "Llama-3.1-70B": (llama3(80, 8192, 64, 8, 28672, factor=8.0), 70_553_706_496),
    "Llama-3.2-1B": (llama3(16, 2048, 32, 8, 8192, factor=32.0, tied=True, head_dim=64), 1_235_814_400),
    "Llama-3.2-3B": (llama3(28, 3072, 24, 8, 8192, factor=32.0, tied=True, head_dim=128), 3_212_749_824),
    "Mistral-7B-v0.1": (mistral(32, 4096, 32, 8, 14336, 32000, 32768, theta=1e4, window=4096), 7_241_732_096),
    "Mistral-7B-v0.3": (mistral(32, 4096, 32, 8, 14336, 32768, 32768, theta=1e6), 7_248_023_552),
    "Qwen2-0.5B": (qwen2(24, 896, 14, 2, 4864, 151936, 32768, window=32768, tied=True), 494_032_768),
    "Qwen2-1.5B": (qwen2(28, 1536, 12, 2, 8960, 151936, 32768, window=32768, tied=True), 1_543_714_304),
    "Qwen3-0.6B": (qwen3(28, 1024, 16, 8, 3072, tied=True), 596_049_920),
    "Qwen3-1.7B": (qwen3(28, 2048, 16, 8, 6144, tied=True), 1_720_574_976),

    # A copy of config.json in ai-dynamo/aiconfigurator (model_configs).
    "Llama-3.1-405B": (llama3(126, 16384, 128, 8, 53248, factor=8.0), 405_853_388_800),

    # Copies of config.json in citsjtu2020/LLM-Prof (Model_Config.md).
    "Qwen2.5-3B": (qwen2(36, 2048, 16, 2, 11008, 151936, 32768, window=32768, tied=True), 3_085_938_688),
    "Qwen2.5-7B": (qwen2(28, 3584, 28, 4, 18944, 152064, 131072), 7_615_616_512),
    "Qwen2.5-14B": (qwen2(48, 5120, 40, 8, 13824, 152064, 131072, rms_norm_eps=1e-5), 14_770_033_664),
    "Qwen2.5-32B": (qwen2(64, 5120, 40, 8, 27648, 152064, 131072, rms_norm_eps=1e-5), 32_763_876_352),
    "Qwen3-4B": (qwen3(36, 2560, 32, 8, 9728, tied=True), 4_022_468_096),
    "Qwen3-8B": (qwen3(36, 4096, 32, 8, 12288), 8_190_735_360),
    "Qwen3-14B": (qwen3(40, 5120, 40, 8, 17408), 14_768_307_200),
    "Qwen3-32B": (qwen3(64, 5120, 64, 8, 25600), 32_762_123_264),

    # No whole config was found. The sizes are from slime's training scripts, and the counts are the hub's.
    "Qwen3-30B-A3B": (qwen3_moe(48, 2048, 32, 4, 6144, expert_size=768), 30_532_122_624),
    "Qwen3-235B-A22B": (qwen3_moe(94, 4096, 64, 4, 12288, expert_size=1536), 235_093_634_560),

    # Copies of config.json in the code and tests of other inference engines.
    "Qwen2.5-72B": (qwen2(80, 8192, 64, 8, 29568, 152064, 32768, max_window_layers=70), 72_706_203_648),
    "Ministral-8B": (
        mistral(36, 4096, 32, 8, 12288, 131072, 32768, theta=1e8, head_dim=128, window=32768), 8_019_808_256),
    "Mistral-Nemo": (
        mistral(40, 5120, 32, 8, 14336, 131072, 1024000, theta=1e6, head_dim=128), 12_247_782_400),
    "Mistral-Small-24B": (
        mistral(40, 5120, 32, 8, 32768, 131072, 32768, theta=1e8, head_dim=128), 23_572_403_200),
    "SmolVLM-2.2B": (
        idefics3(llama(24, 2048, 32, 32, 8192, 49155, ..., theta=273768.0), siglip_400m(384), 3),
        2_246_272_880),
    "Qwen2-VL-2B": (
        qwen_vl("qwen2_vl", 28, 1536, 12, 2, 8960, 151936, 32768, tied=True, vision={}), 2_208_985_600),
    "Qwen2.5-VL-3B": (
        qwen_vl("qwen2_5_vl", 36, 2048, 16, 2, 11008, 151936, 128000, tied=True, vision=MLP_3420),
        3_754_622_976),
    "Qwen2.5-VL-7B": (
        qwen_vl("qwen2_5_vl", 28, 3584, 28, 4, 18944, 152064, 128000, vision=MLP_3420), 8_292_166_656),
    "Voxtral-Mini-4B-Realtime": (voxtral_realtime(), 4_429_679_360),

    # Copies of config.json in public repositories. GLM-OCR's count leaves out its prediction layer.
    "Qwen3-VL-2B": (qwen3_vl(28, 2048, 16, 8, 6144, tied=True, has_small_tower=True), 2_127_532_032),
    "Qwen3-VL-4B": (qwen3_vl(36, 2560, 32, 8, 9728, tied=True, has_small_tower=True), 4_437_815_808),
    "Qwen3-VL-8B": (qwen3_vl(36, 4096, 32, 8, 12288), 8_767_123_696),
    "Qwen3-VL-32B": (qwen3_vl(64, 5120, 64, 8, 25600), 33_357_390_064),
    "Qwen3-VL-30B-A3B": (qwen3_vl_moe(48, 2048, 32, 4, 6144, expert_size=768), 31_070_754_032),
    "Qwen3-VL-235B-A22B": (qwen3_vl_moe(94, 4096, 64, 4, 12288, expert_size=1536), 235_670_022_896),
    "GLM-OCR": (glm_ocr(), 1_107_405_824),

    # The fields of the three configs, as alibaba/rtp-llm's tests list them. They give the small size a
    # vocabulary of 129,280, but its 16.1 billion parameters need the default one.
    "DeepSeek-VL2-tiny": (
        deepseek_vl2(12, 1280, 10, 10, 6848, 129280, experts=64, expert_size=896, **WITHOUT_MLA),
        3_370_501_440),
    "DeepSeek-VL2-small": (
        deepseek_vl2(27, 2048, 16, 16, 10944, ..., experts=64, expert_size=1408), 16_148_349_504),
    "DeepSeek-VL2": (
        deepseek_vl2(..., 2560, ..., ..., 12288, 129280, experts=72, expert_size=1536, **SIGMOID),
        27_480_134_248),

    # transformers' convert_gemma3_weights.py, which wrote the configs.
    "gemma-3-270m": (gemma3_text(18, 640, 4, 1, 2048), 268_098_176),
    "gemma-3-1b": (gemma3_text(26, 1152, 4, 1, 6912), 999_885_952),
    "gemma-3-4b": (gemma3(34, 2560, ..., ..., 10240), 4_300_079_472),
    "gemma-3-12b": (gemma3(48, 3840, 16, 8, 15360), 12_187_325_040),
    "gemma-3-27b": (gemma3(62, 5376, 32, 16, 21504, head_dim=128, query_pre_attn_scalar=168), 27_432_406_640),

    # No whole config was found for the rest. Qwen-VL's sizes are from alibaba/Pai-Megatron-Patch
    # (run_mcore_qwen.sh), and the larger towers' from keras-hub's tests.
    "Qwen2-VL-7B": (qwen_vl("qwen2_vl", 28, 3584, 28, 4, 18944, 152064, 32768, vision={}), 8_291_375_616),
    "Qwen2-VL-72B": (qwen_vl("qwen2_vl", 80, 8192, 64, 8, 29568, 152064, 32768, vision={}), 73_405_560_320),
    "Qwen2.5-VL-32B": (
        qwen_vl("qwen2_5_vl", 64, 5120, 40, 8, 27648, 152064, 128000, vision=MLP_3456), 33_452_718_336),
    "Qwen2.5-VL-72B": (
        qwen_vl("qwen2_5_vl", 80, 8192, 64, 8, 29568, 152064, 128000, vision=MLP_3456), 73_410_777_344),
    # k2-fsa/sherpa-onnx (model-info.md), and ports of Whisper for the third version.
    "whisper-tiny.en": (whisper(4, 384, 51864), 37_760_256),
    "whisper-medium": (whisper(24, 1024), 763_857_920),
    "whisper-large-v2": (whisper(32, 1280), 1_543_304_960),
    "whisper-large-v3": (whisper(32, 1280, 51866, mels=128), 1_543_490_560),
    "whisper-large-v3-turbo": (whisper(32, 1280, 51866, mels=128, decoder_layers=4), 808_878_080),
    # Lightning-AI/litgpt (config.py).
    "Mistral-Large-2407": (mistral(88, 12288, 96, 8, 28672, 32768, 32768, theta=1e6), 122_610_069_504),
    # Idefics3's sizes are from another engine's tests. Aria's were not found.
    "Idefics3-8B": (
        idefics3(llama3(32, 4096, 32, 8, 14336, factor=8.0) | {"vocab_size": 128259}, siglip_400m(364), 2),
        8_462_086_384),
    "Aria": (aria(), 25_307_311_216),
}
# fmt: on

"""Embedders and rerankers give transformers' results, with the same bits in any batch."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from support import image_files, pooling
from support.models import CROSS_ENCODER, MINILM, SIGLIP, edit_json, folder_of
from support.pooling import TEXTS, PoolingStages, assert_same_directions
from support.qwen3_vl import Qwen3VLOracle
from triptych.client import image, message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.models.planning.inspection import inspect
from triptych.models.registry import open_family
from triptych.models.towers.interface import run_to_completion
from triptych.tokenizer.loading import load_served_model

IMAGES = [image_files.circle("red"), image_files.noise(1, (50, 170)), image_files.noise(2, (20, 9))]
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".'
    "<|im_end|>\n<|im_start|>user\n<Instruct>: "
)
LABELS = ["n", "y"]
"""The small tokenizers have a token for each byte, and none for "no" or "yes"."""
AS_RERANKER = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": LABELS}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def load(folder, model_class=transformers.AutoModel):
    return model_class.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


def opened(png):
    return PIL.Image.open(io.BytesIO(png)).convert("RGB")


def stages_of(folder, kernels, **settings):
    stages = PoolingStages(folder, kernels, **settings)
    findings = inspect(stages.family)
    assert (findings.problems, findings.unexpected) == ([], [])
    return stages


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_minilm_equals_transformers_in_any_batch(cpu_kernels, quantization):
    stages = stages_of(folder_of(MINILM), cpu_kernels, quantization=quantization)
    model, tokenizer = load(folder_of(MINILM))
    texts = [*TEXTS, "word " * 254]
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    expected = normalize(torch.stack([each.mean(dim=0) for each in states])).numpy()
    vectors = stages.embed(texts)
    if quantization:
        assert 0.995 <= (vectors * expected).sum(axis=1).min() < 0.99999
    else:
        assert_same_directions(vectors, expected)
    assert np.array_equal(vectors, np.concatenate([stages.embed([text]) for text in texts]))
    assert np.array_equal(vectors, stages.embed(texts[::-1] * 9)[:6][::-1])


@pytest.mark.parametrize("max_length", [None, 9, 10, 40])
def test_cross_encoder_equals_transformers_and_truncates_alike(cpu_kernels, max_length):
    stages = stages_of(folder_of(CROSS_ENCODER), cpu_kernels)
    model, tokenizer = load(folder_of(CROSS_ENCODER), transformers.AutoModelForSequenceClassification)
    queries = [query for query in TEXTS[::2] for _ in TEXTS]
    documents = TEXTS * 3
    inputs = tokenizer(
        queries, documents, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
    )
    scores = stages.score(queries, documents, truncate_prompt_tokens=max_length)
    np.testing.assert_allclose(scores, model(**inputs).logits[:, 0], atol=1e-3)
    assert scores[1] == stages.score(queries[1], documents[1], truncate_prompt_tokens=max_length)[0]


def test_xlm_roberta_joins_every_pooling_mode(cpu_kernels, tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    pooling.save_modules(pooling.save_xlm_roberta(tmp_path), {"pooling_mode": modes})
    model, tokenizer = load(tmp_path)
    expected = []
    for text in TEXTS:
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy()
        weighted = np.average(states, axis=0, weights=range(1, len(states) + 1))
        pooled = [
            states[-1],
            states[0],
            states.max(0),
            states.mean(0),
            states.sum(0) / len(states) ** 0.5,
            weighted,
        ]
        expected.append(np.concatenate(pooled))
    np.testing.assert_allclose(stages_of(tmp_path, cpu_kernels).embed(TEXTS), expected, atol=1e-4)


def test_sentence_transformers_files_set_the_length_the_case_and_the_prompt(cpu_kernels, tmp_path):
    pooling.save_modules(pooling.save_xlm_roberta(tmp_path), {"pooling_mode_cls_token": True}, "Normalize")
    (tmp_path / "sentence_bert_config.json").write_text(
        json.dumps({"max_seq_length": 9, "do_lower_case": True})
    )
    prompts = {"prompts": {"query": "dog "}, "default_prompt_name": "query", "truncate_dim": 20}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    model, tokenizer = load(tmp_path)
    inputs = tokenizer("dog " + TEXTS[-1], truncation=True, max_length=9, return_tensors="pt")
    stages = stages_of(tmp_path, cpu_kernels)
    vectors = stages.embed(TEXTS[-1].upper() * 1000, truncate_prompt_tokens=-1)
    assert_same_directions(vectors, normalize(model(**inputs).last_hidden_state[:, 0, :20]))
    with pytest.raises(InvalidRequest, match=r"inputs\[1\]: it has 40 tokens, and .* is 9 tokens"):
        stages.embed(["a", TEXTS[-1]])
    assert np.array_equal(stages.embed("dog fox", prompt_name=""), stages.embed("fox", prompt_name="query"))


def test_a_typed_special_token_stays_text(cpu_kernels, tmp_path):
    stages = stages_of(pooling.save_xlm_roberta(tmp_path), cpu_kernels)
    model, tokenizer = load(tmp_path)
    token_ids = tokenizer.convert_tokens_to_ids(["<s>", "▁", "<", "/", "s", ">", "</s>"])
    assert_same_directions(
        stages.embed("</s>"), model(torch.tensor([token_ids])).last_hidden_state.mean(dim=1)
    )


def test_xlm_roberta_reranks_through_a_sigmoid(cpu_kernels, tmp_path):
    model_class = transformers.XLMRobertaForSequenceClassification
    model, tokenizer = load(pooling.save_xlm_roberta(tmp_path, model_class, num_labels=1), model_class)
    logits = model(**tokenizer(["the fox"] * 5, TEXTS, padding=True, return_tensors="pt")).logits[:, 0]
    stages = stages_of(tmp_path, cpu_kernels)
    np.testing.assert_allclose(stages.score("the fox", TEXTS), logits.sigmoid(), atol=1e-5)
    np.testing.assert_allclose(stages.score("the fox", TEXTS, use_activation=False), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda folder: pooling.save_modules(folder, {"pooling_mode": "cls"}, "Dense"), "has a Dense module"),
        (lambda folder: pooling.save_modules(folder, {"pooling_mode": "median"}), "pooling .*median"),
        (lambda folder: pooling.save_modules(folder, {}), "lacks 1_Pooling/config.json"),
        (
            lambda folder: edit_json(folder / "config.json", architectures=["XForSequenceClassification"]),
            "2 labels",
        ),
    ],
)
def test_a_recipe_that_is_not_followed_is_refused(tmp_path, change, problem):
    change(pooling.save_xlm_roberta(tmp_path))
    with pytest.raises(StartupError, match=problem):
        open_family(Settings(str(tmp_path)))


def assert_dual_encoder_matches(stages, model, tokenizer, processor):
    length = model.config.text_config.max_position_embeddings
    outputs = model(
        input_ids=tokenizer(TEXTS, padding="max_length", max_length=length, return_tensors="pt").input_ids,
        **processor(list(map(opened, IMAGES)), return_tensors="pt"),
    )
    vectors = stages.embed([*TEXTS, *map(image, IMAGES)])
    assert_same_directions(vectors, torch.cat([outputs.text_embeds, outputs.image_embeds]))
    assert np.array_equal(vectors[2:3], stages.embed(TEXTS[2]))
    tower = stages.towers["image"]
    shapes = [tower.input_specs["pixel_values"].min_shape, tower.input_specs["pixel_values"].max_shape] * 2
    items = [{"pixel_values": torch.randn(1, *shape)} for shape in shapes]
    for item, batched in zip(items, run_to_completion(tower.encode(items)), strict=True):
        assert torch.equal(batched, run_to_completion(tower.encode([item]))[0])


@pytest.mark.parametrize("model_type", ["clip", "siglip", "siglip2"])
def test_dual_encoders_equal_transformers(cpu_kernels, tmp_path, model_type):
    model, processor = pooling.save_dual_encoder(tmp_path, model_type)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_dual_encoder_matches(stages_of(tmp_path, cpu_kernels), model, tokenizer, processor)


@pytest.mark.slow
def test_siglip_equals_transformers_on_real_weights(cpu_kernels):
    model, tokenizer = load(SIGLIP)
    processor = transformers.SiglipImageProcessorPil.from_pretrained(SIGLIP)
    assert_dual_encoder_matches(stages_of(folder_of(SIGLIP), cpu_kernels), model, tokenizer, processor)


@pytest.mark.slow
def test_siglips_tokenizer_is_the_same_from_its_sentencepiece_file_alone(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SIGLIP)
    tokenizer.save_pretrained(tmp_path)
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(folder_of(SIGLIP) / name)
    assert not (tmp_path / "tokenizer.json").exists()
    settings = Settings(str(tmp_path))
    ours = load_served_model(open_family(settings), settings).pooling.text_tokenizer
    assert [ours.tokenize(text, "").token_ids + ours.suffix for text in TEXTS] == tokenizer(TEXTS).input_ids


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_qwen3_embeds_without_a_head_or_a_prefix_in_its_names(cpu_kernels, tmp_path, mode):
    model = pooling.save_qwen3(tmp_path, transformers.Qwen3Model)
    pooling.save_modules(tmp_path, {"pooling_mode": mode}, "Normalize")
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path)
    states = [model(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0] for text in TEXTS]
    expected = normalize(torch.stack([each.mean(dim=0) if mode == "mean" else each[-1] for each in states]))
    # The longest text fills the context.
    stages = stages_of(tmp_path, cpu_kernels, max_model_len=max(map(len, states)))
    assert_same_directions(stages.embed(TEXTS), expected)


def qwen3_pair(tokenizer, instruction, query, document):
    text = f"{JUDGE}{instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    text += "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids


def test_qwen3_reranks_by_its_tokens_for_yes_and_no(cpu_kernels, tmp_path):
    model = pooling.save_qwen3(tmp_path, transformers.Qwen3ForCausalLM)
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path)
    labels = tokenizer.convert_tokens_to_ids(LABELS)
    stages = stages_of(tmp_path, cpu_kernels, hf_overrides=AS_RERANKER)

    def expected(document):
        return (
            model(qwen3_pair(tokenizer, "Find it", "fox", document))
            .logits[0, -1, labels]
            .softmax(0)[1]
            .item()
        )

    np.testing.assert_allclose(stages.score("fox", TEXTS, "Find it"), list(map(expected, TEXTS)), atol=1e-4)
    # Truncation takes from the document, and keeps the end of the template.
    length = qwen3_pair(tokenizer, "Find it", "fox", "the quick brown fox jumps").shape[1]
    [score] = stages.score("fox", TEXTS[-1] * 100, "Find it", truncate_prompt_tokens=length)
    assert score == pytest.approx(expected("the quick brown fox jumps"), abs=1e-4)


def test_qwen3_reranks_by_a_head_of_its_own(cpu_kernels, tmp_path):
    model = pooling.save_qwen3(tmp_path, transformers.Qwen3ForSequenceClassification, num_labels=1)
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path)
    instruction = "Given a web search query, retrieve relevant passages that answer the query"
    expected = [
        model(qwen3_pair(tokenizer, instruction, "fox", text)).logits.sigmoid().item() for text in TEXTS
    ]
    np.testing.assert_allclose(stages_of(tmp_path, cpu_kernels).score("fox", TEXTS), expected, atol=1e-4)


def qwen3_vl_outputs(folder, text, images):
    """Runs transformers on a prompt in which each `<image>` stands for the next image."""
    oracle = Qwen3VLOracle(folder)
    inputs = oracle.image_processor(list(map(opened, images)), return_tensors="pt") if images else {}
    for grid in inputs.get("image_grid_thw", ()):
        text = text.replace(
            "<image>", f"<|vision_start|>{'<|image_pad|>' * int(grid.prod() // 4)}<|vision_end|>", 1
        )
    input_ids = oracle.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    is_image = (input_ids == oracle.model.config.image_token_id).int()
    states = oracle.model.model(input_ids=input_ids, mm_token_type_ids=is_image, **inputs).last_hidden_state[
        0, -1
    ]
    return states, oracle.model.lm_head(states)[oracle.tokenizer.convert_tokens_to_ids(LABELS)]


def test_qwen3_vl_embeds_texts_and_images_under_its_system_prompt(cpu_kernels, tmp_path):
    stages = stages_of(pooling.save_qwen3_vl(tmp_path), cpu_kernels, runner="pooling")
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path)
    expected = []
    for text, images in [("a fox", []), ("<image>a fox", IMAGES[:1])]:
        turns = [("system", "Represent the user's input."), ("user", text)]
        messages = [{"role": role, "content": [{"type": "text", "text": content}]} for role, content in turns]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        expected.append(qwen3_vl_outputs(tmp_path, prompt + "<|endoftext|>", images)[0])
    vectors = stages.embed(["a fox", message("user", image(IMAGES[0]), "a fox")])
    assert_same_directions(vectors, normalize(torch.stack(expected)))


def test_qwen3_vl_reranks_images_for_a_query_with_an_image(cpu_kernels, tmp_path):
    stages = stages_of(pooling.save_qwen3_vl(tmp_path), cpu_kernels, hf_overrides=AS_RERANKER)
    expected = []
    for document, images in [("<image>", [IMAGES[1]]), ("a dog", []), ("<image>", [IMAGES[2]])]:
        text = f"{JUDGE}Find it<Query>:<image>fox\n<Document>:{document}<|im_end|>\n<|im_start|>assistant\n"
        expected.append(qwen3_vl_outputs(tmp_path, text, [IMAGES[0], *images])[1].softmax(0)[1])
    query = message("user", image(IMAGES[0]), "fox")
    scores = stages.score(query, [image(IMAGES[1]), "a dog", image(IMAGES[2])], "Find it")
    np.testing.assert_allclose(scores, expected, atol=1e-4)

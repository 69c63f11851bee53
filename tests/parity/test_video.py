"""Given the same frames, answers equal transformers'. Its video processors need torchvision, so the tests
lay out the prompts and the patches, and take the pixels from its image processors."""

import json

import pytest
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import image_files, video_files
from support.cases import CASES
from support.in_process import Stages
from support.models import SMOLVLM2, folder_of
from support.oracle import ChatOracle
from triptych.client import image, message, video
from triptych.rpc.prompts import from_start, to_start
from triptych.v1.content_pb2 import ChatOptions
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams

FRAMES = [image_files.noise_image(seed, (150, 90)) for seed in range(5)]
PICTURE = image_files.noise_image(9, (60, 120))
TIMES = [0, 1, 2, 3, 4]
DURATION = 5
START = "<|vision_start|>"
END = "<|vision_end|>"


def ask(stages, *parts, num_frames, max_tokens=8):
    return stages.tokenizer.input_processor.build_request(
        GenerateRequest(
            messages=[message("user", *parts)],
            chat=ChatOptions(media_io_kwargs=json.dumps({"video": {"num_frames": num_frames}})),
            sampling=SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=1, ignore_eos=True),
        )
    )


def qwen_video(oracle, name):
    """Returns the video's text and the model's inputs."""
    is_qwen3 = name.startswith("qwen3")
    size = {"patch_size": 16, "image_mean": 0.5, "image_std": 0.5} if is_qwen3 else {}
    stills = Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=10**6, **size)(
        [*FRAMES, FRAMES[-1]], return_tensors="pt"
    )
    _, height, width = stills["image_grid_thw"][0].tolist()
    # A still's patch holds it twice: [pair, frame, patch, color, copy, pixel].
    patches = stills["pixel_values"].view(3, 2, height * width, 3, 2, -1)[:, :, :, :, 0]
    inputs = {
        "pixel_values_videos": patches.permute(0, 2, 3, 1, 4).reshape(3 * height * width, -1),
        "video_grid_thw": torch.tensor([[3, height, width]]),
    }
    pads = "<|video_pad|>" * (height * width // 4)
    if is_qwen3:
        return "".join(f"<{time} seconds>{START}{pads}{END}" for time in (0.5, 2.5, 4.0)), inputs
    if name == "qwen2_5":
        inputs["second_per_grid_ts"] = torch.tensor([2 / (len(FRAMES) / DURATION)])
    return START + 3 * pads + END, inputs


def gemma_video(oracle, name):
    texts, stills = oracle.image_inputs(FRAMES)
    inputs = {
        "pixel_values_videos": stills["pixel_values"],
        "video_position_ids": stills["image_position_ids"],
        "num_frames_per_video": torch.tensor([len(FRAMES)]),
    }
    frames = (
        f"00:0{time} {text.replace('<|image|>', '<|video|>')}"
        for time, text in zip(TIMES, texts, strict=True)
    )
    return " ".join(frames), inputs


@pytest.mark.parametrize(
    "name", ["qwen2", "qwen2_5", "qwen3_vl", "qwen3_5", "gemma4_e2b", "gemma4_a4b", "gemma4_unified"]
)
def test_a_video_between_text_and_a_picture_in_odd_chunks(folders, cpu_kernels, name):
    stages = Stages(folders[name], cpu_kernels)
    clip = video(video_files.lossless(FRAMES, rate=1))
    request = ask(stages, clip, image(image_files.saved(PICTURE, "PNG")), "Why?", num_frames=5)
    assert from_start(to_start(request.prompt, request.sampling))[0] == request.prompt
    [result] = stages.run([request], stages.engine(max_num_batched_tokens=7))

    oracle = CASES[name].oracle(folders[name])
    text, inputs = (gemma_video if name.startswith("gemma") else qwen_video)(oracle, name)
    picture_prompt, picture_inputs = oracle.inputs("Why?", [PICTURE])
    prefix_length = picture_prompt.index(oracle.model.config.image_token_id) - 1
    video_tokens = oracle.tokenizer.encode(text, add_special_tokens=False)
    prompt = picture_prompt[:prefix_length] + video_tokens + picture_prompt[prefix_length:]
    assert list(request.prompt.token_ids) == prompt
    with torch.no_grad():
        logits = oracle.logits(torch.tensor([prompt + result.tokens[:-1]]), {**inputs, **picture_inputs})
    expected = logits[0, len(prompt) - 1 :].log_softmax(1)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)
    assert result.tokens == expected.argmax(1).tolist()


@pytest.mark.parametrize("name", ["aria", "deepseek", "gemma3", "glm_ocr", "llava"])
def test_another_model_answers_as_if_the_frames_were_pictures(folders, cpu_kernels, name):
    stages = Stages(folders[name], cpu_kernels)
    pictures = [image(image_files.saved(frame, "PNG"), detail="low") for frame in FRAMES[:2]]
    texts = ["Frames of a video of 2.0 seconds:\nAt 0.0 seconds: ", "\nAt 1.0 seconds: ", "\n"]
    by_hand = ask(stages, texts[0], pictures[0], texts[1], pictures[1], texts[2], "Why?", num_frames=2)
    as_video = ask(stages, video(video_files.lossless(FRAMES[:2], rate=1)), "Why?", num_frames=2)
    first, second = stages.run([by_hand, as_video])
    assert first.logprobs == second.logprobs


@pytest.mark.slow
def test_smolvlm2_on_real_weights(cpu_kernels):
    folder = folder_of(SMOLVLM2)
    stages = Stages(folder, cpu_kernels)
    frames = [Image.new("RGB", (320, 240), color) for color in ("red", "red", "blue")]
    clip = video(video_files.encode(frames, "mov", "png", rate=1, ticks=[0, 30, 61], pix_fmt="rgb24"))
    question = "Which colors does the video show?"
    request = ask(stages, clip, question, num_frames=3, max_tokens=12)

    oracle = ChatOracle(folder)
    text = (
        "<|im_start|>User: You are provided the following series of three frames "
        "from a 0:01:02 [H:MM:SS] video.\n"
        "\nFrame from 00:00:<image>\nFrame from 00:30:<image>\nFrame from 01:01:<image>"
        f"\n\n{question}<end_of_utterance>\nAssistant:"
    )
    inputs = oracle.processor(text=text, images=frames, do_image_splitting=False, return_tensors="pt")
    assert list(request.prompt.token_ids) == inputs["input_ids"][0].tolist()
    [tokens] = stages.tokens([request])
    with torch.no_grad():
        token_ids = torch.tensor([[*request.prompt.token_ids, *tokens[:-1]]])
        logits = oracle.model(input_ids=token_ids, pixel_values=inputs["pixel_values"]).logits
    assert tokens == logits[0, -len(tokens) :].argmax(1).tolist()

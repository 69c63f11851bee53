"""What transformers answers, greedily and in float32. It shares no code with the product."""

import io
import json

import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from support.audio_files import RATE, samples_of
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW


class ChatOracle:
    def __init__(self, folder):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = None
        loader = transformers.AutoModelForCausalLM
        if (folder / "processor_config.json").exists():
            is_smolvlm2 = json.loads((folder / "config.json").read_text())["model_type"] == "smolvlm"
            image_processor_class = SmolVLMImageProcessorPil if is_smolvlm2 else Idefics3ImageProcessorPil
            # SmolVLM2's own processor needs torchvision for video. For images it writes the same prompt.
            self.processor = transformers.Idefics3Processor(
                image_processor_class.from_pretrained(folder),
                self._tokenizer,
                json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
                self._tokenizer.chat_template,
            )
            loader = transformers.AutoModelForImageTextToText
        self.model = loader.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, messages, **image_options):
        if not self.processor:
            turns = [{"role": each.role, "content": each.content[0].text} for each in messages]
            return self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        turns = [
            {
                "role": each.role,
                "content": [{"type": part.WhichOneof("part"), "text": part.text} for part in each.content],
            }
            for each in messages
        ]
        text = self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        images = [part.image for each in messages for part in each.content if part.HasField("image")]
        if any(image.detail == IMAGE_DETAIL_LOW for image in images):
            image_options["size"] = self.processor.image_processor.max_image_size
        pil_images = [Image.open(io.BytesIO(image.data)) for image in images]
        return self.processor(text=text, images=pil_images or None, return_tensors="pt", **image_options)

    def tokens(self, messages, count, **image_options):
        inputs = self.inputs(messages, **image_options)
        output = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    def text(self, messages, count):
        return self._tokenizer.decode(self.tokens(messages, count), skip_special_tokens=True)

    @torch.no_grad()
    def embeddings(self, messages):
        pixels = self.inputs(messages)["pixel_values"]
        return self.model.get_image_features(pixels, return_dict=True).pooler_output[0]


class SpeechOracle:
    def __init__(self, folder):
        self._processor = transformers.WhisperProcessor.from_pretrained(folder)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def _features(self, wav):
        return self._processor(samples_of(wav), sampling_rate=RATE, return_tensors="pt").input_features

    def tokens(self, wav, language, count, **options):
        """The prompt's tokens and the answer's."""
        options |= {"language": language, "task": "transcribe", "max_new_tokens": count}
        output = self.model.generate(self._features(wav), force_unique_generate_call=True, **options)
        return output[0].tolist()

    def text(self, wav, language, prompt=None):
        options = {"prompt_ids": self._processor.get_prompt_ids(prompt, "pt")} if prompt else {}
        tokens = self.tokens(wav, language, 200, **options)
        return self._processor.decode(tokens, skip_special_tokens=True).strip()

    @torch.no_grad()
    def timed(self, wav):
        """The tokens with timestamps, their log-probabilities, and the probability of no speech."""
        features = self._features(wav)
        options = {"return_timestamps": True, "return_dict_in_generate": True, "output_scores": True}
        output = self.model.generate(features, language="en", force_unique_generate_call=True, **options)
        tokens = output.sequences[0, -len(output.scores) :].tolist()
        logprobs = [
            scores[0].log_softmax(0)[token] for scores, token in zip(output.scores, tokens, strict=True)
        ]
        first = self.model(features, decoder_input_ids=output.sequences[:, :1]).logits[0, 0].softmax(0)
        return tokens, logprobs, first[self.model.generation_config.no_timestamps_token_id - 1].item()

    @torch.no_grad()
    def embeddings(self, wav):
        return self.model.model.encoder(self._features(wav)).last_hidden_state[0]

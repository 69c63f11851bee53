"""Requests go to the replica that has their image or their prefix cached."""

from support import image_files
from support.chat_api import chat, image_part, user


def test_each_image_is_encoded_once_and_both_encoders_are_used(server):
    images = [image_part(image_files.noise(seed)) for seed in range(20)]
    before = server.metric_values("triptych_encoder_tiles_total")
    for text in ("One", "Two"):
        for image in images:
            chat(server, messages=[user(text, image)], max_tokens=2)
    after = server.metric_values("triptych_encoder_tiles_total")

    crops_by_encoder = [new - old for old, new in zip(before, after, strict=True)]
    assert sum(crops_by_encoder) == len(images)
    assert min(crops_by_encoder) > 0


def test_prompt_goes_to_the_decoder_that_has_its_prefix(server):
    def num_cached_tokens(prefix, suffix):
        completion = chat(server, messages=[user(prefix, suffix)], max_tokens=2)
        return completion.usage.prompt_tokens_details.cached_tokens

    for index in range(6):
        prefix = f"{index}" + " word" * 150
        assert num_cached_tokens(prefix, "a") == 0
        assert num_cached_tokens(prefix, "b") >= 128

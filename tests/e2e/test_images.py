"""An image's way through the encoder and its cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import image_files
from triptych.client import image, message


def test_tower_runs_once_for_eight_concurrent_requests_and_a_second_turn(pods, idefics3_oracle):
    shared_image = image(image_files.noise(1), detail="low")
    first_turns = [[message("user", f"Question {index}", shared_image)] for index in range(8)]
    second_turn = [*first_turns[0], message("assistant", "Yes."), message("user", "Why?")]
    num_encoded = pods.counters("encoder")["encoded_sequences"]

    with pods.client() as client, ThreadPoolExecutor(8) as pool:

        def generate(messages):
            chunks = client.generate(messages, temperature=0, max_tokens=6)
            return [token_id for chunk in chunks for token_id in chunk.token_ids]

        first_answers = list(pool.map(generate, first_turns))
        assert pods.counters("encoder")["encoded_sequences"] == num_encoded + 1
        second_answer = generate(second_turn)
        assert pods.counters("encoder")["encoded_sequences"] == num_encoded + 1

    assert first_answers == [idefics3_oracle.tokens(messages, 6) for messages in first_turns]
    assert second_answer == idefics3_oracle.tokens(second_turn, 6)


@pytest.mark.parametrize("size", [(1, 1), (40, 3), (3, 40), (4000, 2)], ids=str)
def test_image_of_any_shape_is_answered(pods, size):
    messages = [message("user", image(image_files.noise(3, size)))]
    with pods.client() as client:
        assert list(client.generate(messages, max_tokens=1))

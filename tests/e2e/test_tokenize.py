"""/tokenize and /detokenize, which take and return the same fields as vLLM's."""

from support import image_files
from support.chat_api import chat, image_part, user


def test_text_round_trip(pods, idefics3_tokenizer):
    text = "Hi 🦩"
    token_ids = idefics3_tokenizer(text).input_ids
    assert pods.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json() == {
        "count": len(token_ids),
        "max_model_len": 4096,
        "tokens": token_ids,
        "token_strs": idefics3_tokenizer.convert_ids_to_tokens(token_ids),
    }
    assert pods.http.post("/detokenize", json={"tokens": token_ids}).json() == {"prompt": text}


def test_count_of_messages_equals_the_prompt_tokens_of_a_chat(pods):
    messages = [user(image_part(image_files.noise(9)), "Hello")]
    body = pods.http.post("/tokenize", json={"model": "model", "messages": messages}).json()
    assert body["count"] == chat(pods, messages=messages).usage.prompt_tokens


def test_long_answer_has_every_token(pods, idefics3_tokenizer):
    text = "Hi 🦩, " * 15_000
    token_ids = idefics3_tokenizer(text).input_ids
    body = pods.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert body["tokens"] == token_ids
    assert body["token_strs"] == idefics3_tokenizer.convert_ids_to_tokens(token_ids)
    assert pods.http.post("/detokenize", json={"tokens": token_ids}).json() == {"prompt": text}


def test_messages_far_past_the_context_are_counted(pods):
    # Clients count a history in order to trim it.
    body = pods.http.post("/tokenize", json={"messages": [user("1," * 150_000)]}).json()
    assert body["count"] > 300_000

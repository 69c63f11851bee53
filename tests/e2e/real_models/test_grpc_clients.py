"""The synchronous and asynchronous clients of `triptych.client` get the same answers as REST callers."""

import torch

from support import audio_files
from support.models import WHISPER
from triptych.client import AsyncClient, audio, image


def test_generate_tokenize_and_detokenize(server, question):
    with server.client() as client:
        chunks = list(client.generate(question.messages, temperature=0, max_tokens=question.max_tokens))
        token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
        assert "".join(chunk.text for chunk in chunks) == question.answer
        assert client.detokenize(token_ids) == question.answer
        assert len(client.tokenize(question.messages)) == chunks[-1].usage.prompt_tokens


def test_transcribe(whisper, spoken, transcript):
    with whisper.grpc_client() as client:
        chunks = list(client.transcribe(audio(spoken)))
    assert "".join(chunk.text for chunk in chunks) == transcript
    assert chunks[-1].summary.language == "en"


def test_audio_embeddings_match_transformers_and_are_cached(whisper, whisper_oracle):
    wav = audio_files.saved(audio_files.tone(523))
    with whisper.grpc_client() as client:
        first = client.encode(audio(wav))
        second = client.encode(audio(wav))
    assert first.shape == (1500, 512)
    assert first.dtype == "float32"
    assert not first.cache_hit
    assert second.cache_hit
    assert second.key == first.key
    assert second.data == first.data

    embeddings = torch.frombuffer(bytearray(first.data), dtype=torch.float32).view(first.shape)
    expected = whisper_oracle.embeddings(wav)
    assert (embeddings - expected).norm() / expected.norm() < 1e-4


async def test_async_generate_encode_and_tokenize(server, question):
    async with AsyncClient(server.address) as client:
        chunks = client.generate(question.messages, temperature=0, max_tokens=question.max_tokens)
        assert "".join([chunk.text async for chunk in chunks]) == question.answer
        embeddings = await client.encode(image(question.png, detail="low"))
        assert embeddings.shape == (64, 576)
        token_ids = await client.tokenize("a <image>")
        assert await client.detokenize(token_ids) == "a <image>"


async def test_async_transcribe_and_get_model(whisper, spoken, transcript):
    async with AsyncClient(whisper.grpc_address) as client:
        assert "".join([chunk.text async for chunk in client.transcribe(audio(spoken))]) == transcript
        model = await client.get_model()
        assert model.name == WHISPER

# What `make serve` serves: pictures and video, speech, and search. The caches are small enough for 6 GiB.
encoder-cache-bytes: 64MiB
models:
  - model: HuggingFaceTB/SmolVLM-256M-Instruct
    kv-cache-memory-bytes: 512MiB
  - model: openai/whisper-base
    kv-cache-memory-bytes: 256MiB
  - model: google/siglip-base-patch16-224
    encoder-cache-bytes: 16MiB

"""The tokenizer service, which owns each request from the public gRPC call to its last token.

1. `servicer` receives the call.
2. `input_processor` validates it, fetches its media and makes a `ProcessedRequest`. `chat.prompt_builder`
   writes the prompt, with `media.images` to decode images and the family's processor to lay them out.
3. `stages.pipeline` streams the request to a decoder, and relays embeddings from an encoder when it asks.
4. `output_processor` turns the decoder's tokens into text, tool calls and log-probabilities.

`speech` transcribes audio by cutting it up and sending a `ProcessedRequest` for each part through step 3.
"""

"""The tokenizer service, which owns each request.

`servicer` takes a call, and `intake` fetches its media. `chat` or `speech` turns it into a
`ProcessedRequest`, off the
event loop, and refuses what can never run. `stages.pipeline` streams the job to a decoder, and relays
embeddings from an encoder whenever the decoder asks. `answers` turns the tokens that come back into text.
"""

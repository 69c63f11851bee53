"""The tokenizer service, which owns each request.

`server` takes a call, and `intake` fetches its media. `questions` or `speech` turns it into a `Job`, off the
event loop, and refuses what can never run. `pipeline` streams the job to a decoder, and relays embeddings
from an encoder whenever the decoder asks. `answers` turns the tokens that come back into text.
"""

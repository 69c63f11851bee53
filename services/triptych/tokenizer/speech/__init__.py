"""From audio to transcripts.

`files` and `live` each make streams of samples, one for every utterance. A `Transcriber` turns such a stream
into text: `windowed` for a model like Whisper, `streaming` for one like Voxtral.
"""

"""From audio to transcripts.

A `transcriber` turns the samples of a file, or of one utterance of a `live` session, into text.
`cutting` first splits them at pauses: into windows for `whisper`, which decodes each in `whisper_window`, or
into segments for a `streaming` model such as Voxtral. `voice_activity` and `transcript` serve them all.
"""

"""From audio to transcripts.

A `transcriber` turns the samples of a file, or of one utterance of a `live` session, into text.
`cutting` first splits them at pauses: into windows for `whisper`, segments for a `streaming` model such as
Voxtral, or `clips` for Qwen3-ASR, whose `word_times` are estimated. `voice_activity` and `transcript` serve
them all.

`whisper_window` divides a window into `sections` with the `speech_detector`, and by `language`.
`whisper_section` decodes each, with the requests of `whisper_model`.
"""

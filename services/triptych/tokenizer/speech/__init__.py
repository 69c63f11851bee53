"""From audio to transcripts.

A `transcriber` turns the samples of a file, or one of the `utterances` of a `live` session, into text. They
are first split at pauses: by `cutting` into windows for `whisper` or `clips` for Qwen3-ASR, whose
`word_times` are estimated, or into `segments` for a `streaming` model such as Voxtral. `voice_activity` and
`transcript` serve them all.

`whisper_window` divides a window into `sections` with the `speech_detector`, and by `language`.
`whisper_section` decodes each with the requests of `whisper_model`, and checks the output with
`whisper_result` and `whisper_timing`. `whisper_overlap` joins the windows.
"""

"""The speech-to-text routes: `transcriptions` for uploaded files, and `realtime` for WebSockets."""

"""The audio routes: `files` for uploads, and `realtime` for WebSockets, in OpenAI's dialect or vLLM's."""

"""Streaming parsers that split a model's text into reasoning, content and tool calls."""

"""From a conversation to a prompt, and from an answer's text back to tool calls."""

"""From a chat request to its prompt, sampling parameters and grammar."""

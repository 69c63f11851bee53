"""The transformer layers that language models and towers are built from, and the loader of their weights."""

"""The routes of models that embed and rerank."""

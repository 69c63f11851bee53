"""Decisions made before any weight is read: whether the tensors fit the config, and where stages run."""

"""The one transformer stack, and how its weights are read."""

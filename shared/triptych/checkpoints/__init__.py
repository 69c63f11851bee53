"""Finding a checkpoint and reading its files. No code from a checkpoint is ever run."""

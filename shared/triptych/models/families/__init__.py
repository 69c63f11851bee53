"""One module or package for each model family, with a `describe` function that `registry.py` names."""

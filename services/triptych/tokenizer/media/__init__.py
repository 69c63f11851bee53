"""From what a request gives, bytes or a URL, to pixels and samples. Nothing here knows of models."""

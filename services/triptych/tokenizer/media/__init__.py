"""From the bytes or the URL that a request gives to pixels, samples and cache keys, for any model."""

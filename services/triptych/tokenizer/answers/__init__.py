"""From a decoder's tokens to the pieces of an answer."""

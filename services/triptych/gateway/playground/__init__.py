"""The page at `/`, which uses only the public routes."""

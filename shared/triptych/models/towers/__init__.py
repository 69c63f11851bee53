"""What the families' towers are made of."""

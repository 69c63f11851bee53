"""What the commands that send many requests share: finding inputs, keeping a server busy, and resuming."""

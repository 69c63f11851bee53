"""What the tests share: inputs, checkpoints, the oracle and ways to run the product."""

"""What is settled before any weight is read: whether the tensors fit, and where each stage runs."""

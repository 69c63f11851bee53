"""A reader for each format of quantized weights. All of them return a `QuantizedWeight`."""

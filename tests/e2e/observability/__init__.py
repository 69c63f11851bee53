"""What an operator and a caller can see of a request: its log line, its timings and the gauges."""

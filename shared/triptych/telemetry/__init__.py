"""The logging, Prometheus metrics and OpenTelemetry tracing that every service uses."""

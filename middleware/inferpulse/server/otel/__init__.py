"""The OpenTelemetry work that has to happen in the app's own process."""

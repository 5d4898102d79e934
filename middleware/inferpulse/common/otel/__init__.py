"""What both sides know of OpenTelemetry."""

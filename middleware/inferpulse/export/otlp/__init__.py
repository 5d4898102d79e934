"""OTLP traces, metrics and logs. Imported only when there is somewhere to send them."""

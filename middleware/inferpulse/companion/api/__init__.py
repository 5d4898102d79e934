"""The answers to `/pulse/*` and `/metrics`."""

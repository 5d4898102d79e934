"""The reverse proxy behind `inferpulse proxy`."""

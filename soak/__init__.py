"""Mixed requests against a real server on loopback, while everything around it goes wrong."""

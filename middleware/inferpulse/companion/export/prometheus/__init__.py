"""Our metrics for a Prometheus scrape."""

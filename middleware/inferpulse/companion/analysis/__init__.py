"""What follows from the facts: each request's timeline, and who slowed whom."""

"""The one way to ask about requests: in flight, in history, in a journal or in an incident."""

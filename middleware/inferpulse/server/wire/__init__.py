"""Reading responses as they pass, and writing errors in each API's own dialect."""

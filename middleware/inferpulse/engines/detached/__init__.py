"""For an engine whose front end runs none of our code, as a Rust one does.

Its schedulers then report everything: arrivals, tokens and endings too. The server that reads them
is either our proxy before that front end, or one that serves only our own routes on `admin_port`.
"""

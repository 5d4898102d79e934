"""All the code that changes a `Record`. It runs as facts are applied, under the companion's lock.

Each function takes (record, time, report) and publishes the events that follow. `table` says in
which order they may come.
"""

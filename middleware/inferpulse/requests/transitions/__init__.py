"""All the code that changes a `Record`. `RequestStore.apply` runs it, under the store's lock.

Each function takes (record, time, report) and publishes the events that follow. `table` says in
which order they may come.
"""

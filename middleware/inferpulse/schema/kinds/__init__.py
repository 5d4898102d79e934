"""One module per event family; one class per kind, whose fields are its `data`."""

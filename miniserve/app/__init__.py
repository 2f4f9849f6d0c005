"""A user's application as data: its graph, its source files and its pickles.

- `deployment` has the objects that a user binds, and `graph` flattens them into a spec.
- `archive` takes a snapshot of the source. `importing` and `snapshot_importer` import from it.
- `builder` is the process that turns an import path into a spec.
- `pickling` and `stored_pickles` write and load pickles. `errors` does that for exceptions.
- `annotations`, `markers` and `tracebacks` inspect a user's code, for a replica too.
"""

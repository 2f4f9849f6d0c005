"""A user's application as data: its graph, its source files and its pickles.

- `deployment` has the objects that a user binds, and `graph` flattens them into a spec.
- `snapshot/` copies the user's code and imports from the copy. `archive` writes its zip files.
- `builder` is the process that turns an import path into a spec, with the help of `importing`.
- `pickling` and `stored_pickles` write and load pickles. `errors` does that for exceptions.
- `script_pickling` and `script_loading` carry the definitions of a script that calls `serve.run`.
- `annotations`, `markers` and `tracebacks` inspect a user's code, for a replica too.
"""

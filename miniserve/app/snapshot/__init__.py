"""The snapshot: a version's copy of the user's own code, and how processes import from it.

A replica may start long after its deploy, or on another node. It must still run the deployed code.

Taking a snapshot
-----------------
A snapshot is the archive of the application's folder (`app/archive.py`), and *extra archives* with
the own code that the application imports from elsewhere. `own_code` tells that from libraries.

1. `capture` runs where the deploy starts, and runs no user code. It packs the folder. Then `scan`
   follows the import `statements`, and `extras` packs what they lead to.
2. `import_watch` runs in the builder. It adds what only running the code reveals, such as a module
   with a computed name. Those files come from the head's disk.

Using a snapshot
----------------
3. A node unpacks all archives into one `tree`, in which each file lies under its original path.
4. `activation` gives a builder or a replica its `sys.path`. `importer` makes Python read the copies
   while modules keep their original paths, so that data files still open through `__file__`.
5. `children` passes that on to new Python processes, with the help of `main_script`.

A working_dir is not in the tree. Its processes run inside a copy of it, which needs no import hook.
"""

"""The functions and decorators that a user's program calls.

`miniserve/__init__.py` exports the public ones. The decorators are in `deployment`, `ingress`,
`batch` and `multiplex`. The modules `run`, `status` and `handles` call a running instance.
"""

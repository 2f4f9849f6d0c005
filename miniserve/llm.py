"""Ray Serve has an `llm` module, and miniserve does not. Importing this says what to do instead."""

from miniserve._unsupported import refusal

raise ImportError(refusal("llm"))

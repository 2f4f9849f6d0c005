"""Here only so that importing from it says what to do instead."""

from miniserve._unsupported import refusal

raise ImportError(refusal("llm"))

"""Gives each fork the randomness that a fresh process would have had.

A generator that took its seed from the system gets a new one in each fork. One whose seed the code
chose continues where the template left it, as it would in every fresh replica.

A value that was *drawn* in the template, such as a UUID, cannot be drawn again. `draws` tells a
template of libraries who did that.
"""

import contextlib
import functools
import gc
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# These only pass a draw on to their caller.
_INTERMEDIARIES = ("random", "secrets", "uuid", "os", __name__)
_NUMPY_SEED_BYTES = 16
# PyTorch's own seed has 53 random bits, and people choose small ones.
_MAX_CHOSEN_TORCH_SEED = 2**33

# These outlive one `watch`, because a template may be forked to make another.
_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_numpy_entropy: set[int] = set()


class Randomness:
    def __init__(self) -> None:
        self.draws: list[tuple[str, str]] = []
        """The package that asked, and the name of the function."""
        self._is_watching = False
        self._is_global_seed_chosen = False
        self._global_state = random.getstate()
        self._numpy_generators: list[Any] = []

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Note the seeds and the draws of the code that runs in this block."""
        functions = [
            name for name in random.__all__ if not name[0].isupper() and name != "getstate"
        ]
        with contextlib.ExitStack() as stack:
            self._wrap(stack, random.Random, "seed", self._on_seed)
            self._wrap(stack, random, "_urandom", self._on_entropy)
            for name in ("urandom", "getrandom", "getpid"):
                self._wrap(stack, os, name, self._on_draw)
            for name in functions:
                self._wrap(stack, random, name, self._on_draw)
            self._is_watching = True
            try:
                yield
            finally:
                self._is_watching = False

    def _wrap(
        self, stack: contextlib.ExitStack, owner: Any, name: str, note: Callable[..., None]
    ) -> None:
        original = getattr(owner, name)

        # A library may keep this wrapper, after `from os import urandom`.
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._is_watching:
                note(name, (*args, *kwargs.values()), result, sys._getframe(1))
            return result

        def restore() -> None:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        if not isinstance(owner, type):
            # Unlike a function, this does not become a method if a class keeps it.
            wrapper = functools.update_wrapper(functools.partial(wrapper), original)
        setattr(owner, name, wrapper)
        stack.callback(restore)

    def _on_seed(self, name: str, args: tuple[Any, ...], result: Any, caller: FrameType) -> None:
        generator, *seed = args
        if not seed or seed[0] is None:
            _unseeded.add(generator)
        else:
            _unseeded.discard(generator)

    def _on_entropy(self, name: str, args: tuple[Any, ...], data: Any, caller: FrameType) -> None:
        is_for_bits = caller.f_code.co_name == "getrandbits" and len(data) == _NUMPY_SEED_BYTES
        if is_for_bits and "numpy.random" in sys.modules:
            _numpy_entropy.add(int.from_bytes(data))
        else:
            self._on_draw("urandom", args, data, caller)

    def _on_draw(self, name: str, args: tuple[Any, ...], result: Any, caller: FrameType) -> None:
        if name in ("seed", "setstate"):
            self._is_global_seed_chosen = bool(args) and args[0] is not None
        while caller.f_back and caller.f_globals.get("__name__") in _INTERMEDIARIES:
            caller = caller.f_back
        package, _, _ = str(caller.f_globals.get("__name__")).partition(".")
        self.draws.append((package, name))

    def prepare(self) -> None:
        """Call this in the template, once it is complete and before `gc.freeze`."""
        self._global_state = random.getstate()
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random is None:
            return
        gc.unfreeze()  # Frozen objects are not listed.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), numpy_random.BitGenerator):
                entropy = getattr(candidate._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy in _numpy_entropy:
                    self._numpy_generators.append(candidate)

    def renew(self) -> None:
        """Call this in each fork. Python has already given the `random` module a new seed."""
        if self._is_global_seed_chosen:
            random.setstate(self._global_state)
        for generator in list(_unseeded):
            generator.seed()
        for bit_generator in self._numpy_generators:
            bit_generator.state = type(bit_generator)().state
        torch = sys.modules.get("torch")
        if torch is not None and torch.initial_seed() > _MAX_CHOSEN_TORCH_SEED:
            torch.default_generator.seed()

"""A mypy plugin, for what annotations cannot say: `plugins = ["miniserve.mypy"]`."""

from collections.abc import Callable
from functools import partial

from mypy.errorcodes import ATTR_DEFINED
from mypy.plugin import AttributeContext, ClassDefContext, Plugin
from mypy.subtypes import find_member
from mypy.types import Instance, Type, get_proper_type

__all__ = ["plugin"]

_HANDLES = ("miniserve.handle.DeploymentHandle", "miniserve.handle._StreamingHandle")


class _Plugin(Plugin):
    def get_class_decorator_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return _make_bindable if fullname == "miniserve.api.deployment.deployment" else None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        return partial(_method_handle, name) if owner in _HANDLES else None


def _make_bindable(context: ClassDefContext) -> None:
    """mypy ignores what a class decorator returns, so the class gets `bind` from a metaclass."""
    info = context.cls.info
    info.metaclass_type = context.api.named_type("miniserve.app.deployment.DecoratedClass")


def _method_handle(name: str, context: AttributeContext) -> Type:
    """`handle.name` is a handle to that method of the deployment's class."""
    handle, aimed = get_proper_type(context.type), get_proper_type(context.default_attr_type)
    if not isinstance(handle, Instance) or not isinstance(aimed, Instance) or handle.type.get(name):
        return aimed
    served = get_proper_type(handle.args[0]) if handle.args else None
    if not isinstance(served, Instance):
        return aimed
    if method := find_member(name, served, served):
        return aimed.copy_modified(args=[method])
    text = f'Deployment "{served.type.name}" has no method "{name}"'
    context.api.fail(text, context.context, code=ATTR_DEFINED)
    return aimed


def plugin(version: str) -> type[Plugin]:
    return _Plugin

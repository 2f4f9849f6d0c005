"""A mypy plugin for two things that annotations cannot express.

    [tool.mypy]
    plugins = ["miniserve.mypy"]

With the plugin, a class that has `@serve.deployment` has `bind` and `options`, and `handle.method`
takes its type from that method of the deployment's class.
"""

from collections.abc import Callable
from functools import partial

from mypy.errorcodes import ATTR_DEFINED
from mypy.plugin import AttributeContext, ClassDefContext, Plugin
from mypy.subtypes import find_member
from mypy.types import Instance, Type, get_proper_type

__all__ = ["plugin"]

# mypy knows a name by the module that defines it. tests/api/test_types.py fails if one moves.
_DEPLOYMENT_DECORATOR = "miniserve.api.deployment.deployment"
_DECORATED_METACLASS = "miniserve.app.deployment.DecoratedClass"
_HANDLE_CLASSES = ("miniserve.handle.DeploymentHandle", "miniserve.handle._StreamingHandle")


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls, with its own version."""
    return _Plugin


class _Plugin(Plugin):
    def get_class_decorator_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        if fullname == _DEPLOYMENT_DECORATOR:
            return _make_bindable
        return None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        class_name, _, attribute = fullname.rpartition(".")
        if class_name in _HANDLE_CLASSES:
            return partial(_handle_attribute_type, attribute)
        return None


def _make_bindable(context: ClassDefContext) -> None:
    """mypy ignores what a class decorator returns, so the class gets `bind` from a metaclass."""
    context.cls.info.metaclass_type = context.api.named_type(_DECORATED_METACLASS)


def _handle_attribute_type(name: str, context: AttributeContext) -> Type:
    """Type `handle.name` as a handle to that method, or report that there is no such method."""
    handle = get_proper_type(context.type)
    default = get_proper_type(context.default_attr_type)
    if not isinstance(handle, Instance) or not isinstance(default, Instance):
        return default
    is_own_attribute = handle.type.get(name) is not None  # Such as `app_name`.
    if is_own_attribute or not handle.args:
        return default
    deployment = get_proper_type(handle.args[0])
    if not isinstance(deployment, Instance):  # A function, or Any.
        return default

    method = find_member(name, deployment, deployment)
    if method is None:
        message = f'Deployment "{deployment.type.name}" has no method "{name}"'
        context.api.fail(message, context.context, code=ATTR_DEFINED)
        return default
    return default.copy_modified(args=[method])

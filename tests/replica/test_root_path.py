"""A FastAPI app's own `root_path`, joined with the proxy's and with the route prefix."""

import pytest

from miniserve.replica.root_path import _join


@pytest.mark.parametrize(
    ("app_root", "proxy_root", "prefix", "path", "root_after", "path_after"),
    [
        ("/gate", "", "", "/x", "/gate", "/x"),
        ("/gate", "", "", "/gate/x", "/gate", "/gate/x"),
        ("/gate", "", "/shop", "/shop/x", "/gate/shop", "/gate/shop/x"),
        ("/gate/", "", "/shop", "/shop", "/gate/shop", "/gate/shop"),
        ("/shop", "", "/shop", "/shop/x", "/shop", "/shop/x"),
        ("/sh", "", "/shop", "/shop/x", "/sh/shop", "/sh/shop/x"),
        ("/gate/shop", "", "/shop", "/shop/x", "/gate/shop", "/gate/shop/x"),
        ("/shop/v1", "", "/shop", "/shop/v1/x", "/shop/v1", "/shop/v1/x"),
        ("/gate", "/gate", "/shop", "/gate/shop/x", "/gate/shop", "/gate/shop/x"),
        ("/gate", "/other", "/shop", "/other/shop/x", "/gate/shop", "/gate/shop/x"),
    ],
)
def test_the_prefix_is_taken_off_the_path_once(
    app_root, proxy_root, prefix, path, root_after, path_after
):
    scope = {"root_path": app_root, "path": path, "raw_path": path.encode()}
    _join(scope, proxy_root, prefix)
    assert scope == {"root_path": root_after, "path": path_after, "raw_path": path_after.encode()}

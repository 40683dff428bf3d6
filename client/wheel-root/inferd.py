"""Makes `import inferd` load the library that inferd-client keeps in `inferd_client/inferd`.

The distribution `inferd` owns the folder `inferd`, which Python prefers to this file, so the two
can be installed together. `inferd_client.pth` shows the library to type checkers and editors. This
file is for `pip install --target`, where Python reads no such file.
"""


def _become_the_package() -> None:
    """Load the package into this module. Another thread may already be waiting for this object."""
    import os
    import sys
    from importlib.machinery import PathFinder

    own = os.path.join(os.path.dirname(__file__), "inferd_client")  # noqa: PTH118, PTH120
    # An editable install of the whole is on the path before this folder, and must win too.
    for folder in sys.path if own in sys.path else [own]:
        found = PathFinder.find_spec("inferd", [folder])
        if found and found.loader and found.submodule_search_locations:
            break
    else:
        raise ImportError(f"the library is missing from {own}; install inferd-client again")
    module = sys.modules[__name__]
    vars(module.__spec__).update(vars(found))
    vars(module).update(
        __path__=found.submodule_search_locations,
        __file__=found.origin,
        __cached__=found.cached,
        __loader__=found.loader,
        __package__=found.parent,
    )
    found.loader.exec_module(module)


if __name__ == "__main__":
    import runpy

    runpy.run_module("inferd.__main__", run_name="__main__")
else:
    _become_the_package()
del _become_the_package

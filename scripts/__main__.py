"""`python -m triptych`, which is also how torchrun starts a training.

It also runs as a plain file, in a clone where only the requirements are installed.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _import_from_clone() -> None:
    """Gives the clone's folders the names that installing would: `scripts/` is `triptych`, `dpr/` `triptych.dpr`."""
    scripts = Path(__file__).resolve().parent
    # Python searches the running script's folder first, where `files` or `hub` could hide another library's module.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != scripts]
    folders = [str(scripts), str(scripts.parent)]
    spec = spec_from_file_location("triptych", scripts / "__init__.py", submodule_search_locations=folders)
    assert spec is not None and spec.loader is not None
    sys.modules["triptych"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["triptych"])


if __name__ == "__main__":
    if not __package__:
        _import_from_clone()
    from triptych.cli import main

    sys.exit(main())

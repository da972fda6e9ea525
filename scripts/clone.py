"""Lets `python scripts/NAME.py` run in a clone that has only requirements.txt, and so no package `triptych`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def import_as_installed() -> None:
    """Gives the clone's folders the names that installing would: `scripts/` is `triptych`, `dpr/` `triptych.dpr`."""
    scripts = Path(__file__).resolve().parent
    # Python searches the running script's folder first, where `files` or `hub` could hide another library's module.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != scripts]
    folders = [str(scripts), str(scripts.parent)]
    spec = spec_from_file_location("triptych", scripts / "__init__.py", submodule_search_locations=folders)
    assert spec is not None and spec.loader is not None
    sys.modules["triptych"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["triptych"])


def run_command(command: str) -> None:
    import_as_installed()
    from triptych.cli import main

    sys.exit(main([command, *sys.argv[1:]]))

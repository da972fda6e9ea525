from release.examples import DPR, HERE, MIMIR  # noqa: F401

ARCHIVE = HERE / "0.1.0.tar.xz"

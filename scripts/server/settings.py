"""The flags of `triptych serve`."""

from dataclasses import dataclass

from triptych.options import Options, option

KEYS_VARIABLE = "TRIPTYCH_API_KEYS"


@dataclass(frozen=True, kw_only=True)
class Serving(Options):
    """Serving."""

    host: str = option("127.0.0.1", f"the address to listen on; any but loopback needs {KEYS_VARIABLE}")
    port: int = option(8000, "0 takes any free one", above=-1, below=2**16)
    queue: int = option(512, "how many rows may wait for a model, before requests get 429", above=0, metavar="ROWS")
    max_body: int = option(2**21, "the size of the largest request", above=0, metavar="BYTES")


SERVING_DEFAULTS = Serving()

"""One side of a timed comparison, in a process of its own: `python contestant.py MODULE FUNCTION ARGUMENTS_AS_JSON`.

The function returns what is to be timed. That is called with each line of standard input, as JSON, and a line with the
seconds and the peak memory goes back. This file imports nothing of ours, so it runs in a peer's environment too.
"""

import json
import os
import sys
import time
from importlib import import_module

from timing import peak_mb

if __name__ == "__main__":
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some libraries print
    module, function, arguments = sys.argv[1:]
    call = getattr(import_module(module), function)(*json.loads(arguments))
    print("ready", file=replies)
    for line in sys.stdin:
        item, started = json.loads(line), time.perf_counter()
        call(item)
        print(json.dumps([time.perf_counter() - started, peak_mb()]), file=replies)

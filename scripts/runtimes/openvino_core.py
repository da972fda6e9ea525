"""The process's one OpenVINO core. Import this module only where OpenVINO is about to be used.

Each core gives a thread a new stack for signal handlers, and puts the earlier one back when it is freed. If two cores
are freed in the order they were made, the thread is left with a stack that is gone, and the next signal, such as
Ctrl-C, crashes the process. So there is one core, and it is never freed.
"""

import os

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # or importing it would report that to its maker

import openvino

CORE = openvino.Core()

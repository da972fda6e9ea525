"""`python -m triptych`, which is also how torchrun starts a training."""

import sys

from triptych.cli import main

sys.exit(main())

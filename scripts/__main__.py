"""`python -m triptych`, which is also how torchrun starts a training."""

from triptych.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

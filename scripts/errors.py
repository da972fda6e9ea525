"""The error that stands for a user's mistake, as opposed to a fault in our code."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A file, flag or argument cannot be used as it is. The message names the cause and, if it can, the remedy.

    The command line prints it in one line. Any other ValueError is a fault of ours, and keeps its traceback.
    """


@contextmanager
def checking(
    where: object = None, refusal: type[Exception] | tuple[type[Exception], ...] = ValueError
) -> Iterator[None]:
    """Raises a `refusal` from inside the block again as a UserError, with `where` in front of its message.

    The model folders and other libraries cannot import UserError, so they refuse bad input with errors of their own.
    Wrap only the call that checks the user's input, or a fault of ours would be blamed on the user.
    """
    try:
        yield
    except refusal as error:
        raise UserError(str(error) if where is None else f"{where}: {error}") from error

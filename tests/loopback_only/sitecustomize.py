"""Python runs this as it starts, in every process that a test starts."""

import guard

guard.watch_this_process()

class UsageError(ValueError):
    """Something the user can mend. The message names the cause and the fix; the command line shows it alone."""

"""The one exception that the command line reports without a traceback."""


class UserError(Exception):
    """A problem with the recipe, the data or the run folder. The message names the cause."""

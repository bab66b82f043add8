"""The errors that a user can mend. Each message is one line with the cause and the remedy."""


class PocketError(Exception):
    """Bad input: a file, a setting or a model that cannot be used."""


class DivergedError(PocketError):
    """The loss or the weights stopped being finite."""

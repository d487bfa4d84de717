"""The errors and warnings that polars_rfvar raises."""


class RfvarError(Exception):
    """The base of every error below."""


class InputError(RfvarError, ValueError):
    """A table or an option that cannot be used."""


class TooFewRowsError(InputError):
    """Too few rows, classes or events for the job."""


class UnknownOutputError(InputError):
    """A class or a cause that training did not see."""


class InputTypeError(RfvarError, TypeError):
    """An argument or a column of the wrong type, or an option that does not exist."""


class LimitError(InputError):
    """A job that is past one of the stated limits."""


class StoredForestError(RfvarError, ValueError):
    """A stored forest that is damaged, or that needs a newer release."""


class DataWarning(UserWarning):
    """Rows were left out, or a column may not be what was meant."""


class UnseenWarning(DataWarning):
    """A label or a group that training did not see."""

"""Every error that edgeship raises. A message names the cause and the next step."""


class EdgeError(Exception):
    """The job failed. Every error that edgeship raises is one of these."""


class InputError(EdgeError, ValueError):
    """The caller gave a file, option or tensor that cannot be used."""


class ModelNotFoundError(InputError):
    """No model of that name is deployed."""


class NoSuchPartError(ModelNotFoundError, KeyError):
    """A release has no model or side file of that name."""

    __str__ = InputError.__str__  # A KeyError would put the message in quotes.


class BundleError(InputError):
    """A bundle, or a stored part of one, is damaged or was made by a newer edgeship."""


class TrustError(EdgeError):
    """Something is not signed by a trusted key, or not meant for this reader."""


class LinkError(EdgeError):
    """The broker or the device cannot be reached."""


class ConversionError(EdgeError):
    """A model cannot be converted as was asked, or the result gives other answers."""


class UnavailableError(EdgeError):
    """A runtime or accelerator is missing here, or does not work."""


class NoAgentError(UnavailableError):
    """A call needs the agent, and none is running on the store."""


class BusyError(EdgeError):
    """An accelerator or a queue is busy. The same call may work later."""


class InferenceError(EdgeError):
    """A runtime failed to load or to run a model."""


class StateLostError(InferenceError):
    """A stream's state is gone, so its sequence has to start again."""


class ChildError(EdgeError):
    """A child process crashed, ran out of time or failed unexpectedly."""

"""The errors a user can cause or cure. Each message names the cause and the way out."""


class ImpastoError(Exception):
    """Base of every error that Impasto raises on purpose."""


class RequestError(ImpastoError, ValueError):
    """A setting, prompt or profile is not valid."""


class ModelError(ImpastoError):
    """A model file or folder cannot be used."""


class DeviceError(ImpastoError):
    """A device is missing or cannot do what was asked."""


class EngineError(ImpastoError):
    """An engine is missing, damaged or cannot be stored."""


class OutOfMemoryError(ImpastoError):
    """The job does not fit in the memory there is."""


class NumericError(ImpastoError):
    """A network produced NaN or infinity."""

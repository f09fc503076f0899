"""Every error that ssdcache raises on purpose."""


class Error(Exception):
    """The base of all ssdcache errors."""


class InputError(Error, ValueError):
    """An argument or a file is wrong. Nothing was changed."""


class StateError(Error, RuntimeError):
    """A call came at the wrong time: out of order, after closing, or after a fork."""


class StoreError(Error):
    """The store could not be opened, read or written."""


class WriteError(StoreError):
    """A write failed, as on a full disk. Nothing is lost, and a `flush` that succeeds ends it."""

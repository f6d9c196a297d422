"""The ways in which a call ends other than done."""


class Error(Exception):
    """The base of this package's exceptions. Its subclass says whether anything changed."""

    __module__ = "ringkv"


class InvalidError(Error, ValueError):
    """The request is wrong, and nothing changed. The same request will fail again."""

    __module__ = "ringkv"


class RefusedError(Error):
    """The cluster could not serve it, and nothing changed. It is safe to try again later."""

    __module__ = "ringkv"


class UnreachableError(RefusedError):
    """Refused because no node that could serve it would connect or answer."""

    __module__ = "ringkv"


class UnknownError(Error):
    """The change may have been made, or may yet appear. Read to find out, or write again."""

    __module__ = "ringkv"


class SupersededError(Error):
    """The caller's own timestamp lost to a newer version, which stands."""

    __module__ = "ringkv"

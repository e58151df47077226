"""The host controller: input pipeline, wire protocol, driver, transports and daemon."""


def get_version() -> str:
    """Return the version of the distribution that installed this package."""
    from importlib import metadata  # slow to import

    try:
        return metadata.version("hwgen")
    except metadata.PackageNotFoundError:
        return metadata.version("hwgen-host")

"""The public API, which __init__.pyi lists. Names load on first use, so that reading flags does not wait for torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

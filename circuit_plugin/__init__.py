"""Find and evaluate the circuits behind a language model's behaviour.

The names in __init__.pyi are imported when first used, so that commands and Dagster start without torch.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""The name of an autotune configuration. Saved cases hold it, and standalone scripts a copy of this code."""

import re
from typing import Any


def name_configuration(configuration: Any) -> str:
    """Its settings, the same in every process and wherever it stands in its list."""
    settings = dict(sorted(configuration.kwargs.items())) | configuration.all_kwargs()
    shown = (
        f"{name}={getattr(value, '__name__', value)}"
        for name, value in settings.items()
        if (name, value) != ("num_ctas", 1)
    )
    return re.sub(" at 0x[0-9a-f]+", "", ", ".join(shown))

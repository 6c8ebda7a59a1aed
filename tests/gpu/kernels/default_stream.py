"""The extension that launches on the default stream, declared as doing so."""

from doubling import double
from extension import ON_CUDA, on_the_default_stream

import kernfuzz as kf

kf.target(double, name="declared_default_stream", default_stream=True, **ON_CUDA)(on_the_default_stream)

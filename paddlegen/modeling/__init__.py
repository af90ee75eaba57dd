"""What the families share: the base classes, the config, and `forward`."""

from paddlegen import _paddle

_paddle.require()

"""From a folder or a hub name to a model of the right family."""

from paddlegen import _paddle

_paddle.require()

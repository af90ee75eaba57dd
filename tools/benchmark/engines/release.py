"""`generate` of the last release, which the environment "release" has installed."""

import paddle

from . import paddlegen as current


class Engine(current.Engine):
    @staticmethod
    def versions() -> dict[str, str]:
        from paddlegen import __version__

        return {"paddlegen": __version__, "paddle": paddle.__version__}

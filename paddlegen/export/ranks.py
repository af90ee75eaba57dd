"""A tensor-parallel export is one whole export for each rank, at PREFIX.rank0, PREFIX.rank1 and so on."""

import itertools
from pathlib import Path

import paddle.distributed as dist

from paddlegen.errors import ModelNotFoundError, OptionError
from paddlegen.export.files import MANIFEST, file_of, rank_prefix
from paddlegen.export.manifest import Manifest
from paddlegen.parallel.mesh import SINGLE, Mesh
from paddlegen.parallel.setup import init_parallel


def refuse_other_layouts(mesh: Mesh) -> None:
    if mesh.world.size > mesh.tensor.size or mesh.sequence_mode:
        raise OptionError(f"Only tensor parallelism can be exported, not pipeline, sequence or data, as in {mesh}.")


def own_prefix(prefix: Path, mesh: Mesh) -> Path:
    return prefix if mesh.tensor.size == 1 else rank_prefix(prefix, mesh.rank)


def outdated(prefix: Path, mesh: Mesh) -> list[Path]:
    """The prefixes that an earlier export with another number of ranks left at this path. Only rank 0 lists them."""
    ranks = mesh.tensor.size
    others = itertools.takewhile(_exists, (rank_prefix(prefix, n) for n in itertools.count(ranks if ranks > 1 else 0)))
    return [] if mesh.rank else [*others, *filter(_exists, [prefix] if ranks > 1 else [])]


def rank_count(prefix: Path) -> int:
    """How many ranks the export at this prefix needs."""
    if _exists(prefix):
        return 1
    found = next(filter(_exists, (rank_prefix(prefix, rank) for rank in (dist.get_rank(), 0))), None)
    if found is None:
        raise ModelNotFoundError(
            f"There is no export {prefix}: {file_of(prefix, MANIFEST)} is missing. Give the path that to_static got."
        )
    return Manifest.read(found).tensor_ranks


def join_ranks(prefix: Path) -> tuple[Path, Mesh]:
    """This rank's prefix, and the mesh that its program needs."""
    if _exists(prefix):
        return prefix, SINGLE
    mesh = init_parallel(tensor=rank_count(prefix))
    return own_prefix(prefix, mesh), mesh


def _exists(prefix: Path) -> bool:
    return file_of(prefix, MANIFEST).is_file()

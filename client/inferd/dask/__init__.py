"""Bulk inference on dask.distributed. It needs the extra: `pip install ".[dask]"`.

with inferd.dask.load("model.onnx") as model:
    outputs = inferd.dask.gather(model.map_array(array))
"""

try:
    import distributed as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        "inferd.dask needs Dask; run `pip install 'dask[array,distributed]'`"
    ) from error

from inferd.dask.arrays import gather
from inferd.dask.model import Model, load

__all__ = ["Model", "gather", "load"]

"""How much host memory is allocated. Set PYTHONMALLOC=malloc to count Python's objects too."""

import ctypes
import gc


class MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`. Unlike the resident size, it does not move with fragmentation."""

    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("heap", ctypes.c_size_t),
        ("___", ctypes.c_size_t * 2),
    )


_malloc_info = ctypes.CFUNCTYPE(MallocInfo)


def bytes_in_use():
    gc.collect()
    info = _malloc_info(("mallinfo2", ctypes.CDLL(None)))()
    return info.heap + info.mapped

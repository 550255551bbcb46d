"""The addresses of SciPy's special functions, BLAS and LAPACK, from its Cython interfaces."""

import ctypes
import re
from functools import cache
from importlib import import_module

# Any other scalar function is in the C library, and the linker resolves it by name.
SPECIAL_FUNCTIONS = frozenset(
    {
        *("gamma", "gammaln", "psi", "erfcx", "erfinv", "erfcinv", "ndtri_exp", "owens_t"),
        *("gammainc", "gammaincc", "gammaincinv", "gammainccinv", "betainc", "betaincinv"),
        *("i0", "i1", "i0e", "i1e", "ive", "kve", "j0", "j1", "jv", "hyp2f1"),
    }
)
_BLAS_FUNCTIONS = ("dgemm", "dgemv")
# The last parameter is Cython's flag `skip_dispatch`.
_FLOAT64_SIGNATURE = re.compile(rb"double \((double, )+int __pyx_skip_dispatch\)")

# Private prototypes, since `ctypes.pythonapi` shares its function objects with every library.
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def get_external_address(name: str) -> int:
    if name in SPECIAL_FUNCTIONS:
        capsules = import_module("scipy.special.cython_special").__pyx_capi__
        (capsule,) = (
            capsule
            for key, capsule in capsules.items()
            if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key)
            and _FLOAT64_SIGNATURE.fullmatch(_get_capsule_name(capsule))
        )
    else:
        library = "blas" if name in _BLAS_FUNCTIONS else "lapack"
        capsule = import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]
    return _get_capsule_pointer(capsule, _get_capsule_name(capsule))

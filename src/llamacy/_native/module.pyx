# cython: language_level=3, auto_pickle=False
"""The engine's handles, which convert arguments, release the GIL and own pointers.

The loops over a vocabulary's strings are here too, for their speed.
"""

cimport cython
cimport engine as c
from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
)
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset
from llamacy_driver cimport LLAMACY_DRIVER_VERSION, llamacy_batch, llamacy_driver

import sys
import time
from array import array

from llamacy import errors

include "handle.pxi"
include "arguments.pxi"
include "schema.pxi"
include "strings.pxi"
include "merging.pxi"
include "backend.pxi"
include "graph.pxi"
include "context.pxi"
include "sampler.pxi"
include "optimizer.pxi"
include "driver.pxi"
include "machine.pxi"

// Drives a llamacy.Context from C or Cython, without the GIL. There is nothing to link against.
#ifndef LLAMACY_DRIVER_H
#define LLAMACY_DRIVER_H

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define LLAMACY_DRIVER_NAME "llamacy.driver"

// A later llamacy may add members at the end of llamacy_driver, and changes nothing else.
enum { LLAMACY_DRIVER_VERSION = 1 };

// A batch of tokens to append to their sequences. Each array has `n_tokens` elements.
typedef struct {
    int64_t n_tokens;
    const int32_t *tokens;
    const int32_t *seq_ids;
    const bool *wanted; // which tokens get a row of logits
} llamacy_batch;

// The functions need no GIL. Each returns 0, or fails having changed nothing; `error` then has the
// calling thread's message.
typedef struct llamacy_driver llamacy_driver;
struct llamacy_driver {
    int version;
    int n_vocab;
    PyObject *owner;
    // Decodes a batch, and writes logits[n_rows][n_vocab]. `n_rows` must be the number of wanted
    // tokens.
    int (*decode)(llamacy_driver *self, const llamacy_batch *batch, float *logits, int64_t n_rows);
    // Drops the tokens at positions from `start` up to `stop`; INT64_MAX reaches the end.
    int (*remove)(llamacy_driver *self, int32_t seq_id, int64_t start, int64_t stop);
    // Replaces sequence `to` with a copy of sequence `from`.
    int (*copy)(llamacy_driver *self, int32_t from, int32_t to);
    const char *(*error)(void);
    // Sets the exception that Python's own call would have raised, and returns -1. It needs the
    // GIL.
    int (*set_exception)(int status);
};

// Opens a driver for a context, or returns NULL with a Python exception set. It needs the GIL. The
// driver keeps the context's adapters and threads as they are now, and keeps its memory alive until
// it is closed.
static inline llamacy_driver *llamacy_open(PyObject *context) {
    PyObject *module = PyImport_ImportModule(LLAMACY_DRIVER_NAME);
    if (!module) return NULL;
    PyObject *capsule = PyObject_CallMethod(module, "_open", "Oi", context, LLAMACY_DRIVER_VERSION);
    Py_DECREF(module);
    if (!capsule) return NULL;
    llamacy_driver *driver = (llamacy_driver *)PyCapsule_GetPointer(capsule, LLAMACY_DRIVER_NAME);
    if (driver) driver->owner = capsule;
    else Py_DECREF(capsule);
    return driver;
}

// Closes a driver, which may be NULL. It needs the GIL.
static inline void llamacy_close(llamacy_driver *driver) {
    if (driver) Py_DECREF(driver->owner);
}

#endif

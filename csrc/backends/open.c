// Opening a backend by its name.
#include <string.h>

#include "backends/backends.h"

lc_status lc_backend_open(const char *name, lc_backend **backend) {
    return strcmp(name, "cpu") == 0 ? lc_cpu_open(backend) : lc_device_open(name, backend);
}

const char *lc_backend_description(const lc_backend *backend) { return backend->description; }

// The backends that lc_backend_open chooses from.
#pragma once

#include "backend_interface/backend.h"

lc_status lc_cpu_open(lc_backend **backend);
lc_status lc_device_open(const char *name, lc_backend **backend);

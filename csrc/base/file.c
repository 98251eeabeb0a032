// Users' files are read with pread: a mapped file that is cut short would kill the process.
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/base.h"

struct lc_file {
    lc_object object;
    int fd;
};

static void destroy_file(void *file) { close(((lc_file *)file)->fd); }

lc_status lc_file_new(int fd, lc_file **file) {
    *file = lc_object_new(sizeof **file, LC_KIND_FILE, destroy_file);
    if (!*file) {
        close(fd);
        return lc_fail_memory();
    }
    (*file)->fd = fd;
    return LC_OK;
}

int lc_file_descriptor(const lc_file *file) { return file->fd; }

lc_status lc_file_read(const lc_file *file, int64_t offset, size_t size, void *into) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pread(file->fd, (char *)into + done, lc_min(size - done, 1 << 30), offset + done);
        if (count > 0) done += count;
        else if (count == 0) return lc_fail(LC_BAD_FILE, "the file was truncated while being read");
        else if (errno != EINTR) return lc_fail(LC_BAD_FILE, "cannot read: %s", strerror(errno));
    }
    return LC_OK;
}

// Users' files are read, and not mapped: a mapped file that is cut short would kill the process.
#include "base/base.h"

struct lc_file {
    lc_object object;
    int fd;
};

static void destroy_file(void *file) { lc_close(((lc_file *)file)->fd); }

lc_status lc_file_new(int fd, lc_file **file) {
    *file = lc_object_new(sizeof **file, LC_KIND_FILE, destroy_file);
    if (!*file) {
        lc_close(fd);
        return lc_fail_memory();
    }
    (*file)->fd = fd;
    return LC_OK;
}

int lc_file_descriptor(const lc_file *file) { return file->fd; }

lc_status lc_file_read(const lc_file *file, int64_t offset, size_t size, void *into) {
    for (size_t done = 0; done < size;) {
        size_t count = lc_min(size - done, 1 << 30);
        LC_TRY(lc_read_at(file->fd, offset + done, &count, (char *)into + done));
        if (count == 0) return lc_fail(LC_BAD_FILE, "the file was truncated while being read");
        done += count;
    }
    return LC_OK;
}

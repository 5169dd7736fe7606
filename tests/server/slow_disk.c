/* Preloaded into a server: each fdatasync takes SLOW_DISK_MS milliseconds. If SLOW_DISK_TRIGGER is
 * set, it does so only while that file exists. */
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

int fdatasync(int file_descriptor) {
    const char *trigger_path = getenv("SLOW_DISK_TRIGGER");
    if (trigger_path && access(trigger_path, F_OK) != 0) return fsync(file_descriptor);
    return poll(NULL, 0, atoi(getenv("SLOW_DISK_MS")));
}

/* Preloaded into a server: sets its wall clock back an hour while the file "step-back" exists. */
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

int gettimeofday(struct timeval *restrict time, void *restrict time_zone) {
    struct timespec current_time;
    clock_gettime(CLOCK_REALTIME, &current_time);
    time->tv_sec = current_time.tv_sec - (access("step-back", F_OK) == 0 ? 3600 : 0);
    time->tv_usec = current_time.tv_nsec / 1000;
    return 0;
}

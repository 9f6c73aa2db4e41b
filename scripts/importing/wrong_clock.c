/* Preloaded into a server, this moves its wall clock by the seconds in SKEW. */

#include <sys/time.h>
#include <time.h>

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    time->tv_sec = now.tv_sec + SKEW;
    time->tv_usec = now.tv_nsec / 1000;
    return 0;
}

/* Runs a build of the kernels for remote.py, which cannot load one that is sanitized or for another CPU.
 *
 * It knows nothing of the kernels' structures: it copies bytes, and calls functions by their names.
 */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CALL, WRITE, READ, RUN };

static void receive(void *out, int64_t size) {
    if (fread(out, 1, (size_t)size, stdin) != (size_t)size) exit(0);
}

static void reply(const void *in, int64_t size) {
    fwrite(in, 1, (size_t)size, stdout);
    fflush(stdout);
}

static int64_t call(const char *name, int64_t a, int64_t b, int64_t c) {
    return ((int64_t(*)(int64_t, int64_t, int64_t))dlsym(RTLD_DEFAULT, name))(a, b, c);
}

static int64_t run, room_bytes;

/* The room has exactly the size that was asked for, and starts as NaN. */
static void *work(void *leads) {
    void *room;
    if (posix_memalign(&room, 64, (size_t)room_bytes)) abort();
    int64_t error = call("memfit_work", run, (int64_t)memset(room, 0xff, (size_t)room_bytes), (int64_t)leads);
    free(room);
    return (void *)error;
}

static int64_t run_with(int64_t helpers) {
    pthread_t threads[helpers + 1];
    call("memfit_begin", run, 0, 0);
    for (int64_t at = 0; at < helpers; at++)
        if (pthread_create(threads + at, NULL, work, NULL)) abort();
    int64_t error = (int64_t)work((void *)1);
    for (int64_t at = 0; at < helpers; at++) pthread_join(threads[at], NULL);
    return error;
}

int main(int count, char **arguments) {
    if (count != 2 || !dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL)) {
        fprintf(stderr, "no library: %s\n", dlerror());
        return 1;
    }
    for (;;) {
        struct {
            int64_t kind, a, b, c;
            char name[64];
        } order;
        int64_t result;
        receive(&order, sizeof order);
        switch (order.kind) {
        case WRITE: receive((void *)order.a, order.b); continue;
        case READ: reply((void *)order.a, order.b); continue;
        case CALL: result = call(order.name, order.a, order.b, order.c); break;
        default: run = order.a, room_bytes = order.b, result = run_with(order.c);
        }
        reply(&result, sizeof result);
    }
}

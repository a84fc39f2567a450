/* The library's entry points: the choice of an instruction set, and the sharing of a program among threads.
 *
 * The threads are the caller's. Each takes the next unit by its ticket, and waits until the units that it
 * depends on are done. So a thread may join a run at any time, or never.
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

#define EXPORTED __attribute__((visibility("default")))

#if defined(__x86_64__)
#include <cpuid.h>
extern const Path avx512_vnni, avx512, avx2_vnni, avx2;
#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif
extern const Path neon_dot, neon;
#endif
extern const Path portable;

static const Path *path = &portable;

typedef struct {
    const char *name;
    const Path *path;
    int works;
} Choice;

/* The `number`th of those that this CPU can run, fastest first. */
static Choice choice_of(i64 number) {
#if defined(__x86_64__)
    unsigned a = 0, b = 0, c = 0, d = 0, basic = 0, saved = 0, more = 0, vnni = 0, newer = 0;
    __get_cpuid(1, &a, &b, &basic, &d);
    if (basic >> 27 & 1) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* what the system saves */
    if (__get_cpuid_count(7, 0, &a, &more, &vnni, &d) && a) __get_cpuid_count(7, 1, &newer, &b, &c, &d);
    int has256 = (saved & 6) == 6 && basic >> 12 & 1 && more >> 5 & 1;                    /* FMA, AVX2 */
    int has512 = has256 && (saved & 0xe0) == 0xe0 && (more & 0xc0030000) == 0xc0030000; /* F, DQ, BW, VL */
    int has256_vnni = has256 && newer >> 4 & 1, has512_vnni = has512 && vnni >> 11 & 1;
#ifdef EMULATED
    has256_vnni = has512 = has512_vnni = has256;
#endif
#elif defined(__aarch64__) && defined(__linux__)
    int has_dot = getauxval(AT_HWCAP) >> 20 & 1;
#elif defined(__aarch64__)
    int has_dot = 0;
#endif
    const Choice choices[] = {
#if defined(__x86_64__)
        {"avx512_vnni", &avx512_vnni, has512_vnni},
        {"avx512", &avx512, has512},
        {"avx2_vnni", &avx2_vnni, has256_vnni},
        {"avx2", &avx2, has256},
#elif defined(__aarch64__)
        {"neon_dot", &neon_dot, has_dot},
        {"neon", &neon, 1},
#endif
        {"portable", &portable, 1},
    };
    for (size_t at = 0; at < sizeof choices / sizeof *choices; at++)
        if (choices[at].works && number-- == 0) return choices[at];
    return (Choice){NULL, &portable, 0};
}

EXPORTED const char *memfit_path_name(i64 number) { return choice_of(number).name; }
EXPORTED void memfit_use_path(i64 number) { path = choice_of(number).path; }

EXPORTED i64 memfit_step_bytes(void) { return sizeof(Step); }
EXPORTED i64 memfit_attention_room(i64 width, i64 relative) { return path->attention_room(width, relative); }

EXPORTED i64 memfit_product_room(i64 inputs, i64 type, i64 streamed) {
    return path->product_room(inputs, type, streamed);
}

EXPORTED i64 memfit_packed_floats(i64 outputs, i64 inputs, i64 type) {
    return path->packed_floats(outputs, inputs, type);
}

EXPORTED i64 memfit_quantized_floats(i64 inputs, i64 type) {
    return words_of(inputs, type) + TRAILER * parts_of(inputs, chunk_inputs(inputs, type));
}

/* `takings` has three numbers for each column: its address, the batch's width, and the batch's address. */
EXPORTED i64 memfit_collate(const i64 *takings, i64 columns, const i64 *rows, i64 count) {
    int error = 0;
    for (; columns-- && !error; takings += 3)
        error = path->collate((const Column *)(intptr_t)takings[0], rows, count, takings[1], (char *)(intptr_t)takings[2]);
    return error;
}

int read_bytes(i64 file, i64 offset, i64 size, void *out) {
    for (i64 done = 0; done < size;) {
        ssize_t got = pread((int)file, (char *)out + done, (size_t)(size - done), offset + done);
        if (got == 0) return CUT_SHORT;
        if (got < 0 && errno != EINTR) return errno;
        done += most(got, 0);
    }
    return 0;
}

/* Reads the spans of a file into `out`, one after another. */
EXPORTED i64 memfit_read_spans(i64 file, const i64 *offsets, const i64 *sizes, i64 count, char *out) {
    int error = 0;
    for (i64 at = 0; at < count && !error; out += sizes[at++]) error = read_bytes(file, offsets[at], sizes[at], out);
    return error;
}

typedef struct {
    const Step *steps;
    i64 count, threads;
    const int *stop; /* once it is set, the units that are left are skipped */
    i64 total, error;
    i64 gap[8], taken, other_gap[8], done, last_gap[8]; /* each counter has a cache line to itself */
} Run;

#define READ(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)

enum { AHEAD_BYTES = 12 << 20, ADVICE_BYTES = 128 << 10, SPINS = 4000, NAP_NANOSECONDS = 20000 };

INLINE int streams(const Step *step) { return step->kind == PRODUCT && !step->packed && step->source.file >= 0; }

/* Taking all the streamed matrices as one sequence, has the system start on what lies AHEAD_BYTES after
 * this unit's slab, in case it has left the page cache. */
static void read_ahead(const Run *run, i64 number, i64 unit) {
#ifdef POSIX_FADV_WILLNEED
    i64 first, count, row_bytes = run->steps[number].source.row_bytes;
    path->reads(run->steps + number, unit, run->threads, &first, &count);
    i64 start = first * row_bytes + AHEAD_BYTES, end = start + count * row_bytes;
    for (i64 passed = 0; passed < run->count && end > 0; passed++) {
        const Step *step = run->steps + (number + passed) % run->count;
        if (!streams(step)) continue;
        const Source *source = &step->source;
        i64 size = source->rows * source->row_bytes;
        /* Linux cuts each request down to the device's read-ahead size. */
        for (i64 at = most(start, 0); at < least(end, size); at += ADVICE_BYTES)
            posix_fadvise((int)source->file, source->offset + at, least(ADVICE_BYTES, least(end, size) - at),
                          POSIX_FADV_WILLNEED);
        start -= size, end -= size;
    }
#else
    (void)run, (void)number, (void)unit;
#endif
}

/* Spins at first, since the steps of one short query take microseconds. */
static void wait_for(const Run *run, i64 done) {
    for (i64 turn = 0; READ(&run->done) < done; turn++) {
        if (turn >= SPINS) nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
}

/* Denormal floats make some CPUs a hundred times slower, and a softmax gives many. Returns the old mode. */
#if defined(__x86_64__)
enum { FLUSH_TO_ZERO = 0x9fc0 };
static uint64_t set_float_mode(uint64_t mode) {
    unsigned before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr((unsigned)mode);
    return before;
}
#else
enum { FLUSH_TO_ZERO };
static uint64_t set_float_mode(uint64_t mode) { return mode; }
#endif

EXPORTED void memfit_begin(Run *run) {
    for (i64 number = 0; number < run->count; number++) run->total += path->units(run->steps + number, run->threads);
}

/* Works until no unit is left to take. Then the thread that `leads` waits for the others' last ones.
 * A thread that comes too late touches nothing but `run`: the steps may be in use again by then. */
EXPORTED i64 memfit_work(Run *run, float *room, i64 leads) {
    uint64_t mode = set_float_mode(FLUSH_TO_ZERO);
    i64 number = -1, first = 0, end = 0, needed = 0; /* the step, its tickets, and those that it waits for */
    for (i64 ticket; (ticket = __atomic_fetch_add(&run->taken, 1, __ATOMIC_RELAXED)) < run->total;) {
        while (ticket >= end) {
            const Step *next = run->steps + ++number;
            first = end, end += path->units(next, run->threads);
            if (!next->beside) needed = first;
        }
        wait_for(run, needed);
        if (!READ(run->stop) && !READ(&run->error)) {
            if (streams(run->steps + number)) read_ahead(run, number, ticket - first);
            int error = path->work(run->steps + number, ticket - first, run->threads, room);
            if (error) __atomic_store_n(&run->error, error, __ATOMIC_RELAXED);
        }
        __atomic_fetch_add(&run->done, 1, __ATOMIC_RELEASE);
    }
    if (leads) wait_for(run, run->total);
    set_float_mode(mode);
    return READ(&run->error);
}

/* A loader's batch: chosen rows of a column, widened and padded in one pass. */
#pragma once

#include "source.h"

enum { STRETCH = 32 }; /* at -O2, compilers vectorize only a loop whose length they know */

#define WIDENING(name, From, To)                                                      \
    static void name(const void *source, i64 first, i64 count, void *target) {        \
        const From *restrict from = (const From *)source + first;                     \
        To *restrict to = target;                                                     \
        for (; count >= STRETCH; count -= STRETCH, from += STRETCH, to += STRETCH) {  \
            From some[STRETCH];                                                       \
            __builtin_memcpy(some, from, sizeof some);                                \
            for (int i = 0; i < STRETCH; i++) to[i] = (To)some[i];                    \
        }                                                                             \
        for (i64 i = 0; i < count; i++) to[i] = (To)from[i];                          \
    }

WIDENING(from_int8, int8_t, i64)
WIDENING(from_int16, int16_t, i64)
WIDENING(from_int32, int32_t, i64)
WIDENING(from_int64, i64, i64)
WIDENING(from_uint8, uint8_t, i64)
WIDENING(from_uint16, uint16_t, i64)
WIDENING(from_uint32, uint32_t, i64)
WIDENING(from_float, float, float)
WIDENING(from_double, double, float)
WIDENING(from_bool, uint8_t, uint8_t)

static void from_half(const void *source, i64 first, i64 count, void *target) {
    for (i64 at = 0; at < count; at += LANES) {
        halves stored = {0};
        i64 some = least(LANES, count - at);
        __builtin_memcpy(&stored, (const uint16_t *)source + first + at, (size_t)some * 2);
        vf values = widened(stored, STORED_F16);
        __builtin_memcpy((float *)target + at, &values, (size_t)some * 4);
    }
}

/* In the order of `COLUMN_TYPES`, in library.py. */
static const struct {
    void (*widen)(const void *source, i64 first, i64 count, void *target);
    i64 out_bytes;
} WIDENINGS[] = {
    {from_int8, 8},   {from_int16, 8}, {from_int32, 8}, {from_int64, 8}, {from_uint8, 8},  {from_uint16, 8},
    {from_uint32, 8}, {from_int64, 8}, {from_half, 4},  {from_float, 4}, {from_double, 4}, {from_bool, 1},
};

INLINE void fill(char *out, i64 count, i64 out_bytes, i64 value) {
    if (out_bytes == 8)
        for (i64 i = 0; i < count; i++) ((i64 *)out)[i] = value;
    else if (out_bytes == 4)
        for (i64 i = 0; i < count; i++) ((float *)out)[i] = (float)value;
    else
        __builtin_memset(out, value != 0, (size_t)count);
}

static int collate(const Column *column, const i64 *rows, i64 count, i64 width, char *out) {
    i64 item = column->item, size = WIDENINGS[column->type].out_bytes;
    for (i64 at = 0; at < count; at++, out += width * item * size) {
        i64 row = rows[at];
        if (row < 0 || row >= column->rows) return OUT_OF_RANGE;
        i64 start = column->edges ? column->edges[row] : row * width;
        i64 end = column->edges ? column->edges[row + 1] : start + width;
        if (start < 0 || end < start || end > column->items || end - start > width) return OUT_OF_RANGE;
        i64 first = start * item, values = (end - start) * item, padding = width * item - values;
        char *to = out + column->pads_left * padding * size;
        WIDENINGS[column->type].widen(column->values, first, values, to);
        fill(column->pads_left ? out : out + values * size, padding, size, column->pad);
        for (i64 i = 0; column->nulls && i < values; i++)
            if (column->nulls[first + i]) fill(to + i * size, 1, size, -1);
    }
    return 0;
}

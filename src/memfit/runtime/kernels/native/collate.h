/* A loader's batch: chosen rows of a column, widened and padded in one pass. */
#pragma once

#include "source.h"

enum { STRETCH = 32 }; /* at -O2, compilers vectorize only a loop whose length they know */
enum { LINE_BYTES = 64, FETCHED_BYTES = 2048 };

#define WIDENING(name, From, To)                                                                     \
    static void name(const void *restrict from, i64 count, void *restrict to) {                      \
        i64 at = 0;                                                                                  \
        for (; at + STRETCH <= count; at += STRETCH)                                                 \
            for (i64 i = 0; i < STRETCH; i++) ((To *)to)[at + i] = (To)((const From *)from)[at + i]; \
        for (; at < count; at++) ((To *)to)[at] = (To)((const From *)from)[at];                      \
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

static void from_half(const void *from, i64 count, void *to) {
    for (i64 at = 0; at < count; at += LANES) {
        halves stored = {0};
        i64 some = least(LANES, count - at);
        __builtin_memcpy(&stored, (const uint16_t *)from + at, (size_t)some * 2);
        vf values = widened(stored, STORED_F16);
        __builtin_memcpy((float *)to + at, &values, (size_t)some * 4);
    }
}

/* In the order of `COLUMN_TYPES`, in library.py. */
static const struct {
    void (*widen)(const void *from, i64 count, void *to);
    i64 in_bytes, out_bytes;
} WIDENINGS[] = {
    {from_int8, 1, 8},  {from_int16, 2, 8},  {from_int32, 4, 8},  {from_int64, 8, 8},
    {from_uint8, 1, 8}, {from_uint16, 2, 8}, {from_uint32, 4, 8}, {from_int64, 8, 8},
    {from_half, 2, 4},  {from_float, 4, 4},  {from_double, 8, 4}, {from_bool, 1, 1},
};

INLINE void fill(char *out, i64 count, i64 out_bytes, i64 value) {
    if (out_bytes == 8)
        for (i64 i = 0; i < count; i++) ((i64 *)out)[i] = value;
    else if (out_bytes == 4)
        for (i64 i = 0; i < count; i++) ((float *)out)[i] = (float)value;
    else
        __builtin_memset(out, value != 0, (size_t)count);
}

/* Finds a row's items, and says whether they lie inside the column and fit the batch. */
INLINE int locate(const Column *column, i64 row, i64 width, i64 *start, i64 *end) {
    if (row < 0 || row >= column->rows) return 0;
    *start = column->edges ? column->edges[row] : row * width;
    *end = column->edges ? column->edges[row + 1] : *start + width;
    return 0 <= *start && *start <= *end && *end <= column->items && *end - *start <= width;
}

static int collate(const Column *column, const i64 *rows, i64 count, i64 width, char *out) {
    const char *stored = column->values;
    i64 item = column->item, size = WIDENINGS[column->type].out_bytes, start, end;
    i64 item_bytes = item * WIDENINGS[column->type].in_bytes;
    for (i64 at = 0; at < count; at++, out += width * item * size) {
        /* Shuffled rows are far apart, so the CPU cannot foresee the next. */
        if (at + 1 < count && locate(column, rows[at + 1], width, &start, &end))
            for (i64 byte = 0; byte < least((end - start) * item_bytes, FETCHED_BYTES); byte += LINE_BYTES)
                __builtin_prefetch(stored + start * item_bytes + byte);
        if (!locate(column, rows[at], width, &start, &end)) return OUT_OF_RANGE;
        i64 values = (end - start) * item, padding = width * item - values;
        char *to = out + column->pads_left * padding * size;
        WIDENINGS[column->type].widen(stored + start * item_bytes, values, to);
        fill(column->pads_left ? out : out + values * size, padding, size, column->pad);
        for (i64 i = 0; column->nulls && i < values; i++)
            if (column->nulls[start * item + i]) fill(to + i * size, 1, size, -1);
    }
    return 0;
}

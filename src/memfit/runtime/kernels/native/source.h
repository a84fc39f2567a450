/* Any block of a matrix as floats, however it is stored, and with an adapter's change added.
 *
 * Nothing is held between two calls, so such a matrix takes the same memory as a plain one.
 */
#pragma once

#include "tiles.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE vf widened(halves stored, i64 format) {
    vu bits = __builtin_convertvector(stored, vu);
    if (format == STORED_BF16) return (vf)(bits << 16);
    vi size = (vi)(bits & 0x7fff);
    vi normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23)); /* the last is for infinities */
    return (vf)((vu)choose(size < 0x400, to_floats(size) * 0x1p-24f, (vf)normal) | (bits & 0x8000) << 16);
}

enum {
    READ_BYTES = 16 << 10,
    GAP_BYTES = 2 << 10, /* reading past this much takes as long as a second read */
    RANKS = 8,           /* that are added at a time */
    CHANGE_ROWS = 128,
    CHANGE_COLUMNS = 384,
};

INLINE int is_plain(const Source *source) { return !source->is_scattered && !source->rank; }

/* Up to LANES values that lie `step` bytes apart. */
INLINE vf picked(const char *stored, i64 step, i64 count, i64 format) {
    vf floats = splat(0);
    halves some = {0};
    char *to = format == STORED_F32 ? (char *)&floats : (char *)&some;
    if (format == STORED_F32 && step == 4 && count >= LANES)
        memcpy(&floats, stored, sizeof floats);
    else if (format != STORED_F32 && step == 2 && count >= LANES)
        memcpy(&some, stored, sizeof some);
    else if (format == STORED_F32)
        for (i64 at = 0; at < least(count, LANES); at++) memcpy(to + 4 * at, stored + at * step, 4);
    else
        for (i64 at = 0; at < least(count, LANES); at++) memcpy(to + 2 * at, stored + at * step, 2);
    return format == STORED_F32 ? floats : widened(some, format);
}

/* `count` lines that lie `pitch` bytes apart, each of `length` values that lie `step` bytes apart. */
typedef struct {
    const char *stored;
    i64 count, pitch, length, step, format;
} Lines;

INLINE vf part_of(Lines lines, i64 line, i64 at) {
    return picked(lines.stored + line * lines.pitch + at * lines.step, lines.step, lines.length - at, lines.format);
}

static void put_rows(Lines lines, Rows out) {
    for (i64 line = 0; line < lines.count; line++)
        for (i64 at = 0; at < lines.length; at += LANES)
            store_some(row_of(out, line) + at, part_of(lines, line, at), lines.length - at);
}

static void put_columns(Lines lines, Rows out) {
    for (i64 at = 0; at < lines.length; at += LANES)
        for (i64 line = 0; line < lines.count; line += LANES) {
            vf v[LANES];
            for (int i = 0; i < LANES; i++) v[i] = line + i < lines.count ? part_of(lines, line + i, at) : splat(0);
            transpose(v);
            for (i64 i = 0; i < least(LANES, lines.length - at); i++)
                store_some(row_of(out, at + i) + line, v[i], lines.count - line);
        }
}

/* The file's own values. They are read in lines along the axis where they lie closest, and lines that are near
 * each other share a read. */
static int read_block(const Source *source, i64 row, i64 rows, i64 column, i64 columns, Rows out) {
    char stored[READ_BYTES];
    const int by_rows = rows == 1 ? columns > 1 : columns > 1 && source->step_bytes <= source->row_bytes;
    const i64 along = by_rows ? source->step_bytes : source->row_bytes, length = by_rows ? columns : rows;
    const i64 across = by_rows ? source->row_bytes : source->step_bytes, lines = by_rows ? rows : columns;
    const i64 size = source->stored == STORED_F32 ? 4 : 2;
    const i64 start = source->offset + row * source->row_bytes + column * source->step_bytes;
    const i64 run = along > GAP_BYTES ? 1 : 1 + (READ_BYTES - size) / most(along, 1);
    for (i64 at = 0; at < length; at += run) {
        const i64 count = least(run, length - at), span = (count - 1) * along + size;
        const int are_near = across <= span + GAP_BYTES;
        const i64 pitch = are_near ? across : span, together = 1 + (READ_BYTES - span) / most(pitch, 1);
        for (i64 line = 0; line < lines; line += together) {
            const i64 taken = least(together, lines - line), first = start + line * across + at * along;
            for (i64 l = 0; l < (are_near ? 1 : taken); l++) {
                i64 bytes = are_near ? span + (taken - 1) * pitch : span;
                int error = read_bytes(source->file, first + l * across, bytes, stored + l * pitch);
                if (error) return error;
            }
            Lines found = {stored, taken, pitch, count, along, source->stored};
            if (by_rows)
                put_rows(found, (Rows){row_of(out, line) + at, out.stride});
            else
                put_columns(found, (Rows){row_of(out, at) + line, out.stride});
        }
    }
    return 0;
}

/* Each value gains its ranks' products in their order, so it does not depend on the block that it is in. */
static int add_change(const Source *source, i64 row, i64 rows, i64 column, i64 columns, Rows out) {
    float left[CHANGE_ROWS * RANKS], right[RANKS * CHANGE_COLUMNS];
    for (i64 first = 0; first < source->rank; first += RANKS) {
        const i64 ranks = least(RANKS, source->rank - first);
        if (ranks < RANKS) memset(left, 0, sizeof left), memset(right, 0, sizeof right);
        int error = read_block(source->factors, row, rows, first, ranks, (Rows){left, RANKS});
        if (!error) error = read_block(source->factors + 1, first, ranks, column, columns, (Rows){right, CHANGE_COLUMNS});
        if (error) return error;
        for (i64 r = 0; r < rows; r++) {
            vf by[RANKS];
            UNROLLED for (int k = 0; k < RANKS; k++) by[k] = splat(left[r * RANKS + k] * (float)source->scale);
            for (i64 at = 0; at < columns; at += LANES) {
                vf v = load_some(row_of(out, r) + at, columns - at);
                UNROLLED for (int k = 0; k < RANKS; k++)
                    v = fused(by[k], load_some(right + k * CHANGE_COLUMNS + at, columns - at), v);
                store_some(row_of(out, r) + at, v, columns - at);
            }
        }
    }
    return 0;
}

/* At most CHANGE_ROWS rows. */
static int fetch_block(const Source *source, i64 row, i64 rows, i64 column, i64 columns, Rows out) {
    int error = read_block(source, row, rows, column, columns, out);
    for (i64 at = 0; at < columns && !error; at += CHANGE_COLUMNS)
        error = add_change(source, row, rows, column + at, least(CHANGE_COLUMNS, columns - at), (Rows){out.at + at, out.stride});
    return error;
}

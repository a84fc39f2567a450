/* From weights as they are stored to panels.
 *
 * A panel has all the chunks of PANEL outputs. In integers, a chunk starts with a step of scales and
 * one of corrections; in int8, each later run of it has corrections too.
 */
#pragma once

#include "quantize.h"
#include "source.h"

/* Rows of `source` as floats. They are put in `room`, unless they can be used where they are. */
static int fetch_rows(const Source *source, i64 first, i64 count, i64 width, float *room, Rows *rows) {
    if (source->file < 0) {
        *rows = (Rows){(float *)(intptr_t)(source->offset + first * source->row_bytes), source->row_bytes / 4};
        return 0;
    }
    *rows = (Rows){room, width};
    if (!is_plain(source)) return fetch_block(source, first, count, 0, width, *rows);
    const i64 offset = source->offset + first * source->row_bytes, size = count * source->row_bytes;
    if (source->stored == STORED_F32) return read_bytes(source->file, offset, size, room);
    i64 total = count * width;
    char *stored = (char *)room + 2 * total; /* widening from the front never overtakes it */
    int error = read_bytes(source->file, offset, size, stored);
    for (i64 at = 0; at < total && !error; at += LANES) {
        halves some = {0};
        if (total - at >= LANES)
            memcpy(&some, stored + 2 * at, sizeof some);
        else
            memcpy(&some, stored + 2 * at, 2 * (size_t)(total - at));
        store_some(room + at, widened(some, source->stored), total - at);
    }
    return error;
}

INLINE i64 chunk_steps(i64 inputs, i64 type) {
    i64 words = words_of(inputs, type);
    return type == FLOAT32 ? words : 1 + (type == INT8 ? parts_of(words, RUN) : 1) + words;
}

static i64 panel_floats(i64 inputs, i64 type) {
    i64 chunk = chunk_inputs(inputs, type), rest = inputs % chunk;
    return PANEL * (inputs / chunk * chunk_steps(chunk, type) + (rest ? chunk_steps(rest, type) : 0));
}

static i64 packed_floats(i64 outputs, i64 inputs, i64 type) {
    return parts_of(outputs, PANEL) * panel_floats(inputs, type);
}

/* Up to LANES rows of `words` become one vector of each step. A run of steps leaves a gap before it. */
INLINE void interleave(Rows rows, i64 count, i64 words, int in_runs, float *out) {
    for (i64 at = 0; at < words; at += LANES) {
        vf v[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            v[i] = i < count ? load_some(row_of(rows, i) + at, words - at) : splat(0);
        transpose(v);
        UNROLLED for (int i = 0; i < LANES; i++)
            if (at + i < words) store(out + (at + i + (in_runs ? 1 + (uint32_t)(at + i) / RUN : 0)) * PANEL, v[i]);
    }
}

static void pack_integers(Rows rows, const float *gain, i64 count, i64 inputs, i64 type, float *out) {
    enum { MOST_WORDS = USUAL_BLOCKS * BLOCK / 2 };
    _Static_assert(MOST_WORDS >= INT8_BLOCKS * BLOCK / 4, "a chunk of bytes must fit too");
    float quantized[LANES * MOST_WORDS];
    i64 words = words_of(inputs, type);
    for (i64 i = 0; i < LANES; i++)
        out[i] = i < count ? quantize_chunk(row_of(rows, i), gain, inputs, type, 1, quantized + i * MOST_WORDS) : 0;
    out += PANEL;
    if (type != INT8) {
        for (i64 i = 0; i < LANES; i++) out[i] = i < count ? own_correction(quantized + i * MOST_WORDS, words, type) : 0;
        interleave((Rows){quantized, MOST_WORDS}, count, words, 0, out + PANEL);
        return;
    }
    interleave((Rows){quantized, MOST_WORDS}, count, words, 1, out);
    for (i64 at = 0; at < words; at += RUN, out += (1 + RUN) * PANEL) {
        vu sum = (vu)splat(0), zeros = (vu)splat_int(0x01010101) * BYTE_ZERO;
        for (i64 k = 0; k < least(RUN, words - at); k++) sum = dot8(sum, zeros, (vu)load(out + (1 + k) * PANEL));
        store(out, (vf)negated8(sum));
    }
}

/* The panel that starts at the output `first`. `room` takes LANES rows. */
static int pack_panel(const Step *step, i64 first, float *room, float *panel) {
    i64 inputs = step->width, type = step->type, chunk = chunk_inputs(inputs, type);
    for (int v = 0; v < TILE_VECTORS; v++, first += LANES) {
        i64 count = most(0, least(LANES, step->source.rows - first));
        Rows rows = {room, 0};
        int error = count ? fetch_rows(&step->source, first, count, inputs, room, &rows) : 0;
        if (error) return error;
        float *out = panel + v * LANES;
        if (type == FLOAT32) {
            interleave(rows, count, inputs, 0, out);
            continue;
        }
        for (i64 at = 0; at < inputs; at += chunk, out += chunk_steps(chunk, type) * PANEL)
            pack_integers((Rows){rows.at + at, rows.stride}, step->gain ? step->gain + at : NULL, count, least(chunk, inputs - at), type, out);
    }
    return 0;
}

/* The panels of `columns` outputs, for a matrix that is not plain. A few of its rows would take as many reads
 * as many rows do, so it is fetched a chunk of inputs at a time, in blocks as high as `room_floats` allows. */
static int pack_blocks(const Step *step, i64 first, i64 columns, float *room, i64 room_floats, float *panels) {
    const i64 inputs = step->width, type = step->type, size = panel_floats(inputs, type), end = round_up(columns, PANEL);
    const i64 chunk = type == FLOAT32 ? 2 * BLOCK : chunk_inputs(inputs, type);
    const i64 height = least(CHANGE_ROWS, room_floats / chunk / LANES * LANES);
    for (i64 at = 0; at < inputs; at += chunk, panels += chunk_steps(chunk, type) * PANEL)
        for (i64 row = 0; row < end; row += LANES) {
            const i64 width = least(chunk, inputs - at), count = most(0, least(LANES, columns - row));
            if (row % height == 0 && count) {
                int error = fetch_block(&step->source, first + row, least(height, columns - row), at, width, (Rows){room, chunk});
                if (error) return error;
            }
            Rows rows = {room + row % height * chunk, chunk};
            float *out = panels + row / PANEL * size + row % PANEL;
            if (type == FLOAT32)
                interleave(rows, count, width, 0, out);
            else
                pack_integers(rows, step->gain ? step->gain + at : NULL, count, width, type, out);
        }
    return 0;
}

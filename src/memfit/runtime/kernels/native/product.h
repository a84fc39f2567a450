/* out = activation(in * weights' + bias), from panels that are resident or are made a slab at a time. */
#pragma once

#include "activations.h"
#include "pack.h"

enum {
    BLOCK_ROWS = 264,          /* whose unfinished sums are kept between two chunks */
    FEW_ROWS = 24,             /* for these, fetching the weights takes as long as using them */
    UNIT_ROWS = 4 * TILE_ROWS, /* the fewest that are worth a unit of their own */
    SLAB_ROWS = 1024,          /* the fewest that are worth reading and packing a slab again */
    SLAB_FLOATS = 3 << 17,     /* the most weights that a thread holds when it streams, but for one panel */
};

static i64 slab_panels(i64 inputs, i64 type) {
    return most(1, least(GROUP / PANEL, SLAB_FLOATS / panel_floats(inputs, type)));
}

/* The sums between chunks, the rows that are being packed, and the slab. */
static i64 product_room(i64 inputs, i64 type, i64 streamed) {
    i64 slab = streamed ? slab_panels(inputs, type) * panel_floats(inputs, type) : 0;
    return BLOCK_ROWS * GROUP + (streamed ? round_up(LANES * inputs, 16) : 0) + slab;
}

typedef struct {
    i64 panels, across, down; /* a step's units form a grid of `across` by `down` */
} Grid;

static Grid grid_of(const Step *step, i64 threads) {
    i64 panels = parts_of(step->source.rows, PANEL), rows = *step->count;
    i64 widest = step->packed ? GROUP / PANEL : slab_panels(step->width, step->type);
    i64 across = parts_of(panels, widest), down = parts_of(rows, BLOCK_ROWS);
    /* Narrow slabs would have many threads each fetch all the rows, for little work on them. */
    if (!step->packed) down = most(1, least(threads / across, rows / SLAB_ROWS));
    /* The threads must end together. */
    if (across * down < 8 * threads)
        across = least(panels, round_up(across, down && threads % down == 0 ? threads / down : threads));
    if (across * down < threads) down = most(down, least(threads / across, rows / UNIT_ROWS));
    return (Grid){panels, across, rows ? down : 0};
}

static void product_reads(const Step *step, i64 unit, i64 threads, i64 *first, i64 *count) {
    Grid grid = grid_of(step, threads);
    i64 column = unit / grid.down;
    *first = grid.panels * column / grid.across * PANEL;
    *count = least(step->source.rows, grid.panels * (column + 1) / grid.across * PANEL) - *first;
}

/* One row's `sums` of a chunk, scaled, and added to `before`. */
INLINE void gather_sums(const float *sums, const float *scales, float scale, const float *before, float *out,
                        i64 columns, int is_integer) {
    for (i64 at = 0; at < columns; at += LANES) {
        vf v = load(sums + at), sum = load(before + at);
        store(out + at, is_integer ? fused(to_floats((vi)v), load(scales + at) * scale, sum) : v + sum);
    }
}

/* Up to a group of columns, for up to a block of rows. */
static void multiply(const Step *step, const float *panels, i64 column, i64 columns, i64 row, i64 rows,
                     float *unfinished) {
    _Alignas(64) float sums[TILE_ROWS * GROUP], bias[GROUP] = {0}, scales[GROUP];
    const i64 inputs = step->width, type = step->type, chunk = chunk_inputs(inputs, type);
    const i64 count = parts_of(columns, PANEL), size = panel_floats(inputs, type), is_integer = type != FLOAT32;
    const i64 tile_rows = type == FLOAT32 || type == INT8 ? TILE_ROWS : INT16_ROWS, tiles = parts_of(rows, tile_rows);
    TileFunction *run = type == FLOAT32 ? tile_float32 : type == INT8 ? tile_int8 : tile_int16;
    if (step->bias) memcpy(bias, step->bias + column, 4 * (size_t)columns);
    const float *in = row_of(step->in, row), *weights = panels;
    for (i64 at = 0; at < inputs; at += chunk) {
        const i64 is_last = at + chunk >= inputs, words = words_of(least(chunk, inputs - at), type);
        const i64 floats = chunk_steps(least(chunk, inputs - at), type) * PANEL;
        /* What comes next: this group's next chunk, or the next group's first. Each tile fetches its share. */
        uintptr_t next = (uintptr_t)(is_last ? panels + count * size : weights + floats);
        const uintptr_t share = (uintptr_t)(4 * floats / tiles);
        ProductTile tile = {.stride = step->in.stride, .steps = words};
        tile.ahead_bytes = (share * FETCH_STEPS + (uintptr_t)words - 1) / (uintptr_t)words;
        for (i64 p = 0; p < count && is_integer; p++) memcpy(scales + p * PANEL, weights + p * size, 4 * PANEL);
        for (i64 done = 0, taken; done < rows; done += taken, next += share) {
            taken = next_rows(rows - done, tile_rows);
            tile.a = in + done * tile.stride;
            float *out = row_of(step->out, row + done) + column;
            for (i64 p = 0; p < count; p++) {
                tile.panel = weights + p * size + is_integer * PANEL;
                tile.out = sums + p * PANEL;
                tile.ahead = next + (uintptr_t)(4 * p * size);
                run(&tile, taken);
            }
            for (i64 r = 0; r < taken; r++) {
                float *kept = unfinished + (done + r) * GROUP, *own = sums + r * GROUP;
                const float *before = at ? kept : bias;
                if (is_integer)
                    gather_sums(own, scales, tile.a[r * tile.stride + words + SCALE], before, is_last ? own : kept, columns, 1);
                else
                    gather_sums(own, scales, 1, before, is_last ? own : kept, columns, 0);
            }
            for (i64 r = 0; r < taken && is_last; r++)
                deliver(sums + r * GROUP, out + r * step->out.stride, columns, step->activation, step->merge);
        }
        in += words + is_integer * TRAILER;
        weights += floats;
    }
}

/* The panels of `columns` outputs. No sums are unfinished yet, so blocks can pass through their room. */
static int pack_panels(const Step *step, i64 first, i64 columns, float *room, float *rows, float *panels) {
    if (!is_plain(&step->source)) return pack_blocks(step, first, columns, room, BLOCK_ROWS * GROUP, panels);
    int error = 0;
    for (i64 at = 0; at < columns && !error; at += PANEL)
        error = pack_panel(step, first + at, rows, panels + at / PANEL * panel_floats(step->width, step->type));
    return error;
}

static int product_unit(const Step *step, i64 unit, i64 threads, float *room) {
    Grid grid = grid_of(step, threads);
    i64 column, columns, size = panel_floats(step->width, step->type);
    product_reads(step, unit, threads, &column, &columns);
    const float *panels;
    if (step->packed) {
        panels = step->packed + column / PANEL * size;
    } else {
        float *rows = room + BLOCK_ROWS * GROUP, *slab = rows + round_up(LANES * step->width, 16);
        int error = pack_panels(step, column, columns, room, rows, slab);
        if (error) return error;
        panels = slab;
    }
    i64 part = unit % grid.down, row = *step->count * part / grid.down, end = *step->count * (part + 1) / grid.down;
    i64 group = end - row <= FEW_ROWS ? PANEL : GROUP;
    for (i64 rows; row < end; row += rows) {
        rows = parts_of(end - row, parts_of(end - row, BLOCK_ROWS));
        for (i64 at = 0; at < columns; at += group)
            multiply(step, panels + at / PANEL * size, column + at, least(group, columns - at), row, rows, room);
    }
    return 0;
}

INLINE i64 pack_unit_columns(const Step *step) { return is_plain(&step->source) ? PANEL : GROUP; }

static int pack_unit(const Step *step, i64 unit, float *room) {
    i64 first = unit * pack_unit_columns(step), columns = least(pack_unit_columns(step), step->source.rows - first);
    float *panels = step->packed + first / PANEL * panel_floats(step->width, step->type);
    return pack_panels(step, first, columns, room, room, panels);
}

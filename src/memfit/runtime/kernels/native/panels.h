/* The small products inside attention: some rows of one head, against a panel that has a vector in each lane. */
#pragma once

#include "tiles.h"

enum { KEYS = 96 }; /* in a block */

/* Up to PANEL rows, scaled. If they fill no more than half of the panel, the other half is not written. */
INLINE void lay_panel(Rows rows, i64 count, i64 width, float scale, float *panel) {
    for (i64 first = 0; first < (count > PANEL / 2 ? PANEL : PANEL / 2); first += LANES)
        for (i64 at = 0; at < width; at += LANES) {
            vf v[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                v[i] = first + i < count ? load_some(row_of(rows, first + i) + at, width - at) * scale : splat(0);
            transpose(v);
            UNROLLED for (int i = 0; i < LANES; i++) store(panel + (at + i) * PANEL + first, v[i]);
        }
}

/* Rows that lie far apart would each cost a miss of the TLB, for every panel of queries. */
static void copy_rows(Rows rows, i64 first, i64 end, i64 width, float *out) {
    for (i64 row = first; row < end; row++)
        for (i64 at = 0; at < width; at += LANES, out += LANES)
            store(out, load_some(row_of(rows, row) + at, width - at));
}

/* For each of `count` rows that `copy_rows` gave, its products with a panel of `lanes` vectors. */
INLINE void score_rows(const float *rows, i64 count, i64 width, const float *panel, i64 lanes, float *out) {
    ProductTile tile = {.stride = round_up(width, LANES), .panel = panel, .steps = width};
    for (i64 row = 0, taken; row < count; row += taken) {
        tile.a = rows + row * tile.stride, tile.out = out + row * PANEL;
        (lanes > PANEL / 2 ? score_tile : half_score_tile)(&tile, taken = next_rows(count - row, TILE_ROWS));
    }
}

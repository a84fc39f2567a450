/* Attention for one head of one piece, a block of keys at a time, so its room does not depend on the length.
 *
 * Each lane is a query. Blocks start at fixed positions of the text, and a hidden key adds exactly zero, so a
 * query's result does not depend on the queries beside it.
 */
#pragma once

#include "activations.h"
#include "panels.h"
#include "relative.h"

/* A panel of queries: their vectors, what they have gathered so far, and their softmax's state. */
INLINE i64 queries_floats(i64 width) { return (2 * round_up(width, LANES) + 2) * PANEL; }

static i64 attention_room(i64 width, i64 relative) {
    i64 padded = round_up(width, LANES), more = relative ? relative_floats(width) : 0;
    return PIECE_QUERIES / PANEL * queries_floats(width) + 2 * KEYS * padded + (KEYS + padded) * PANEL + more;
}

static void take_queries(Rows rows, i64 count, i64 width, float scale, float *panel) {
    i64 padded = round_up(width, LANES);
    lay_panel(rows, count, width, scale, panel);
    for (i64 at = 0; at < (padded + 1) * PANEL; at += LANES) store(panel + padded * PANEL + at, splat(0));
    for (i64 at = 0; at < PANEL; at += LANES) store(panel + (2 * padded + 1) * PANEL + at, splat(-3e38f));
}

static void give_results(const float *gathered, i64 count, i64 width, Rows rows) {
    const float *totals = gathered + round_up(width, LANES) * PANEL;
    for (i64 first = 0; first < count; first += LANES) {
        vf share = 1 / load(totals + first);
        for (i64 at = 0; at < width; at += LANES) {
            vf v[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) v[i] = load(gathered + (at + i) * PANEL + first) * share;
            transpose(v);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (first + i < count) store_some(row_of(rows, first + i) + at, v[i], width - at);
        }
    }
}

/* Adds the biases to the scores of the keys from `first` to `end`, and hides those that are out of reach. */
static void adjust(const Step *step, const Piece *piece, i64 head, i64 query, i64 queries, i64 first, i64 end,
                   float *scores) {
    const int masked = query + queries - 1 - first > step->before || end - 1 - query > step->after;
    if (!masked && !step->distances.at && !step->bias) return;
    for (i64 key = first; key < end; key++, scores += PANEL)
        for (i64 at = 0; at < queries; at += LANES) {
            vf v = load(scores + at);
            i64 distance = query + at - key;
            if (step->distances.at)
                v = fused(load_some(row_of(step->distances, head) + distance, queries - at), splat(LOG2_E), v);
            if (step->bias) v += step->bias[piece->key_row + key * piece->step] * LOG2_E;
            vi back = lanes_from((int32_t)distance);
            if (masked) v = choose((back > (int32_t)step->before) | (-back > (int32_t)step->after), splat(-INFINITY), v);
            store(scores + at, v);
        }
}

/* Turns scores into shares of a softmax that goes on from earlier blocks. `fading` is for what those gave. */
INLINE void soften(float *scores, i64 keys, int vectors, float *totals, float *tops, vf *fading) {
    vf top[TILE_VECTORS], sum[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) top[v] = load(tops + v * LANES), sum[v] = splat(0);
    for (i64 key = 0; key < keys; key++)
        UNROLLED for (int v = 0; v < vectors; v++) top[v] = larger(top[v], load(scores + key * PANEL + v * LANES));
    for (i64 key = 0; key < keys; key++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            vf share = two_to(load(scores + key * PANEL + v * LANES) - top[v]);
            store(scores + key * PANEL + v * LANES, share);
            sum[v] += share;
        }
    UNROLLED for (int v = 0; v < vectors; v++) {
        fading[v] = two_to(load(tops + v * LANES) - top[v]);
        store(tops + v * LANES, top[v]);
        store(totals + v * LANES, fused(load(totals + v * LANES), fading[v], sum[v]));
    }
}

INLINE void gather_values(float *scores, i64 keys, const float *values, i64 width, int vectors, float *gathered,
                          float *mixed) {
    const i64 padded = round_up(width, LANES);
    vf fading[TILE_VECTORS];
    soften(scores, keys, vectors, gathered + padded * PANEL, gathered + (padded + 1) * PANEL, fading);
    ProductTile tile = {.stride = padded, .panel = scores, .steps = keys};
    for (i64 at = 0, taken; at < width; at += taken) {
        tile.a = values + at, tile.out = mixed + at * PANEL;
        (vectors == TILE_VECTORS ? mix_tile : half_mix_tile)(&tile, taken = next_rows(width - at, TILE_ROWS));
    }
    for (i64 at = 0; at < width * PANEL; at += PANEL)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *own = gathered + at + v * LANES;
            store(own, fused(load(own), fading[v], load(mixed + at + v * LANES)));
        }
}

static void attention_unit(const Step *step, i64 unit, float *room) {
    const Piece *piece = step->pieces + unit / step->heads;
    const i64 head = unit % step->heads, width = step->width, padded = round_up(width, LANES);
    const i64 key_head = head / (step->heads / step->key_heads), size = queries_floats(width);
#define HEAD_OF(rows, row, head) {row_of(rows, row) + (head) * width, (rows).stride * piece->step}
    const Rows queries = HEAD_OF(step->in, piece->query_row, head), out = HEAD_OF(step->out, piece->query_row, head);
    const Rows all_keys = HEAD_OF(step->key, piece->key_row, key_head);
    const Rows all_values = HEAD_OF(step->value, piece->key_row, key_head);
#undef HEAD_OF
    float *keys = room, *values = keys + KEYS * padded, *scores = values + KEYS * padded;
    float *mixed = scores + KEYS * PANEL, *panels = mixed + padded * PANEL;
    for (i64 at = 0; at < piece->count; at += PANEL)
        take_queries((Rows){row_of(queries, at), queries.stride}, least(PANEL, piece->count - at), width,
                     (float)step->scale * LOG2_E, panels + at / PANEL * size);
    Relative relative = step->index ? relative_in(room + attention_room(width, 0), width) : (Relative){0};

    const i64 start = most(0, piece->first - step->before);
    const i64 stop = least(piece->length, piece->first + piece->count + step->after);
    for (i64 from = start, to; from < stop; from = to) {
        to = least(stop, (from / KEYS + 1) * KEYS);
        copy_rows(all_keys, from, to, width, keys);
        copy_rows(all_values, from, to, width, values);
        if (step->index) meet_block(&relative, step, piece, head, keys, from, to);
        for (i64 at = 0; at < piece->count; at += PANEL) {
            const i64 query = piece->first + at, count = least(PANEL, piece->count - at);
            const i64 first = most(from, query - step->before), end = least(to, query + count + step->after);
            if (first >= end) continue;
            float *panel = panels + at / PANEL * size;
            score_rows(keys + (first - from) * padded, end - first, width, panel, count, scores);
            if (step->index) add_relative(&relative, step, piece, panel, query, count, first, end, scores);
            adjust(step, piece, head, query, count, first, end, scores);
            const float *seen = values + (first - from) * padded;
            if (count > PANEL / 2)
                gather_values(scores, end - first, seen, width, TILE_VECTORS, panel + padded * PANEL, mixed);
            else
                gather_values(scores, end - first, seen, width, TILE_VECTORS / 2, panel + padded * PANEL, mixed);
        }
    }
    for (i64 at = 0; at < piece->count; at += PANEL)
        give_results(panels + at / PANEL * size + padded * PANEL, least(PANEL, piece->count - at), width,
                     (Rows){row_of(out, at), out.stride});
}

/* DeBERTa's disentangled attention. Each distance between two tokens has a key, which the query meets, and a
 * query, which the key meets. Both products are added to the tokens' own.
 *
 * They are made only for the distances between one piece and one block of keys, so the room does not depend on
 * the text's length, and a short text does not pay for the whole table.
 */
#pragma once

#include "activations.h"
#include "panels.h"

enum { BAND = PIECE_QUERIES + 2 * PANEL }; /* a piece's queries, with a margin on each side */

typedef struct {
    float *rows;        /* one head's vector for each distance, from `lowest` up */
    float *band;        /* by key and then by query: the key's product with the query of their distance */
    float *panel, *sums;
    i64 from, lowest;   /* the block's first key, and its last key's distance from the piece's first query */
} Relative;

INLINE i64 relative_floats(i64 width) {
    return (PIECE_QUERIES + KEYS + PANEL) * round_up(width, LANES) + KEYS * BAND + (KEYS + PANEL) * PANEL;
}

INLINE Relative relative_in(float *room, i64 width) {
    float *panel = room + (PIECE_QUERIES + KEYS) * round_up(width, LANES);
    float *band = panel + PANEL * round_up(width, LANES);
    return (Relative){.rows = room, .panel = panel, .band = band, .sums = band + KEYS * BAND};
}

static void copy_distances(const Step *step, Rows table, i64 head, i64 lowest, i64 count, float *out) {
    table.at += head * step->width;
    for (i64 at = 0; at < count; at++, out += round_up(step->width, LANES))
        copy_rows(table, step->index[lowest + at], step->index[lowest + at] + 1, step->width, out);
}

/* Once for each block. `keys` has those from `from` to `to`. */
static __attribute__((noinline)) void meet_block(Relative *own, const Step *step, const Piece *piece, i64 head,
                                                 const float *keys, i64 from, i64 to) {
    const i64 width = step->width, padded = round_up(width, LANES), distances = piece->count + to - from - 1;
    own->from = from, own->lowest = piece->first - (to - 1);
    /* Each lane is a distance here. For one key, those are consecutive queries. */
    for (i64 done = 0; done < distances && step->position_queries.at; done += PANEL) {
        const i64 lanes = least(PANEL, distances - done), met = piece->first - (own->lowest + done);
        const i64 first = most(from, met - (lanes - 1)), end = least(to, met + piece->count);
        copy_distances(step, step->position_queries, head, own->lowest + done, lanes, own->rows);
        lay_panel((Rows){own->rows, padded}, lanes, width, (float)step->scale * LOG2_E, own->panel);
        score_rows(keys + (first - from) * padded, end - first, width, own->panel, lanes, own->sums);
        for (i64 key = first; key < end; key++)
            for (i64 at = 0; at < lanes; at += LANES)
                store(own->band + (key - from) * BAND + PANEL + key - met + at,
                      load(own->sums + (key - first) * PANEL + at));
    }
    if (step->position_keys.at) copy_distances(step, step->position_keys, head, own->lowest, distances, own->rows);
}

/* Adds to the scores of a panel of `count` queries from `query`, for the keys from `first` to `end`.
 * Lanes past the last query get whatever the room holds, and nothing reads their results. */
static __attribute__((noinline)) void add_relative(const Relative *own, const Step *step, const Piece *piece,
                                                   const float *panel, i64 query, i64 count, i64 first, i64 end,
                                                   float *scores) {
    if (step->position_keys.at) {
        const float *rows = own->rows + (query - (end - 1) - own->lowest) * round_up(step->width, LANES);
        score_rows(rows, count + end - first - 1, step->width, panel, count, own->sums);
    }
    for (i64 key = first; key < end; key++, scores += PANEL)
        for (i64 at = 0; at < count; at += LANES) {
            vf v = load(scores + at);
            /* The next query is one further from this key, so its sum is a row down and a lane along. */
#define ALONG_DIAGONAL(lane, start) (start)[(lane) * (PANEL + 1)]
            const float *start = own->sums + (end - 1 - key + at) * PANEL + at;
            if (step->position_keys.at) v += (vf){EACH_LANE(ALONG_DIAGONAL, start)};
#undef ALONG_DIAGONAL
            if (step->position_queries.at)
                v += load(own->band + (key - own->from) * BAND + PANEL + query - piece->first + at);
            store(scores + at, v);
        }
}

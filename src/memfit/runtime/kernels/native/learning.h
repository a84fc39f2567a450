/* The parts of the frozen tagger that arrays do badly: an LSTM's recurrence, both ways, and Adam.
 *
 * A recurrence's rows are all the first words, then all the second ones, and so on, longest sentence first.
 * `index` has the row at which each of these `count` positions starts, and then the number of rows.
 *
 * `in` has the gates: input, forget, output and candidate. The first three are a sigmoid of twice their sum.
 * `out` has the states, `key` the cells, and `value` the weights by which a state adds to the next gates.
 */
#pragma once

#include "activations.h"
#include "tiles.h"

enum { ADAM_UNIT = 1 << 15 };

/* Panels of a matrix whose value for an input and an output lies at `input * down + output * across`. */
INLINE void to_panels(const float *matrix, i64 inputs, i64 down, i64 outputs, i64 across, float *packed) {
    for (i64 first = 0; first < outputs; first += PANEL)
        for (i64 input = 0; input < inputs; input++, packed += PANEL) {
            const float *from = matrix + input * down + first * across;
            if (first + PANEL <= outputs)
                UNROLLED for (int at = 0; at < PANEL; at++) packed[at] = from[at * across];
            else
                for (int at = 0; at < PANEL; at++) packed[at] = first + at < outputs ? from[at * across] : 0;
        }
}

static void add_product(const float *in, i64 in_stride, i64 rows, const float *packed, i64 inputs, i64 outputs,
                        float *out, i64 out_stride) {
    float sums[TILE_ROWS * PANEL];
    for (i64 first = 0; first < outputs; first += PANEL)
        for (i64 row = 0, some; row < rows; row += some) {
            some = next_rows(rows - row, TILE_ROWS);
            score_tile(&(ProductTile){in + row * in_stride, in_stride, packed + first * inputs, inputs, sums, 0, 0}, some);
            for (i64 at = 0; at < some; at++)
                deliver_as(sums + at * PANEL, out + (row + at) * out_stride + first, least(PANEL, outputs - first),
                           IDENTITY, ADD);
        }
}

/* The gates come in as the inputs' share of their sums, and are left activated. */
static void recur(const Step *step) {
    i64 width = step->width;
    to_panels(step->value.at, width, step->value.stride, 4 * width, 1, step->packed);
    for (i64 position = 0; position < *step->count; position++) {
        i64 start = step->index[position], rows = step->index[position + 1] - start;
        i64 before = position ? step->index[position - 1] : 0;
        if (position)
            add_product(row_of(step->out, before), step->out.stride, rows, step->packed, width, 4 * width,
                        row_of(step->in, start), step->in.stride);
        for (i64 row = 0; row < rows; row++)
            for (i64 at = 0; at < width; at += LANES) {
                i64 some = width - at;
                vf gates[4];
                UNROLLED for (int gate = 0; gate < 4; gate++) {
                    float *place = row_of(step->in, start + row) + gate * width + at;
                    vf sum = load_some(place, some) + load_some(step->bias + gate * width + at, some);
                    gates[gate] = gate == 3 ? activated(sum, TANH) : sigmoid(sum + sum);
                    store_some(place, gates[gate], some);
                }
                vf cell = gates[0] * gates[3];
                if (position) cell += gates[1] * load_some(row_of(step->key, before + row) + at, some);
                store_some(row_of(step->key, start + row) + at, cell, some);
                store_some(row_of(step->out, start + row) + at, gates[2] * activated(cell, TANH), some);
            }
    }
}

/* `out` has the states' gradients. The gates are replaced by the gradients of their sums, and each cell by
 * what it passes back to the one before. */
static void recur_back(const Step *step) {
    i64 width = step->width, going_on = 0;
    to_panels(step->value.at, 4 * width, 1, width, step->value.stride, step->packed);
    for (i64 position = *step->count - 1; position >= 0; position--) {
        i64 start = step->index[position], later = step->index[position + 1];
        i64 before = position ? step->index[position - 1] : 0;
        add_product(row_of(step->in, later - !going_on), step->in.stride, going_on, step->packed, 4 * width, width,
                    row_of(step->out, start), step->out.stride);
        for (i64 row = 0; row < later - start; row++)
            for (i64 at = 0; at < width; at += LANES) {
                i64 some = width - at;
                float *gates = row_of(step->in, start + row) + at, *cell = row_of(step->key, start + row) + at;
                vf entering = load_some(gates, some), keeping = load_some(gates + width, some);
                vf showing = load_some(gates + 2 * width, some), candidate = load_some(gates + 3 * width, some);
                vf earlier = position ? load_some(row_of(step->key, before + row) + at, some) : splat(0);
                vf squashed = activated(load_some(cell, some), TANH);
                vf d_state = load_some(row_of(step->out, start + row) + at, some);
                vf d_cell = d_state * showing * (1 - squashed * squashed);
                if (row < going_on) d_cell += load_some(row_of(step->key, later + row) + at, some);
                store_some(gates, d_cell * candidate * 2 * entering * (1 - entering), some);
                store_some(gates + width, d_cell * earlier * 2 * keeping * (1 - keeping), some);
                store_some(gates + 2 * width, d_state * squashed * 2 * showing * (1 - showing), some);
                store_some(gates + 3 * width, d_cell * entering * (1 - candidate * candidate), some);
                store_some(cell, d_cell * keeping, some);
            }
        going_on = later - start;
    }
}

/* `in` has the gradients, `key` and `value` their moments, `out` the weights and `distances` their average.
 * `gain` has the numbers of `AdamRates`, in learning.py. */
static void adam_unit(const Step *step, i64 unit) {
    const float scale = step->gain[0], trace = step->gain[1], first_decay = step->gain[2], second_decay = step->gain[3];
    const float epsilon = step->gain[4], rate = step->gain[5], pull = step->gain[6];
    const float *gradients = step->in.at;
    float *firsts = step->key.at, *seconds = step->value.at, *weights = step->out.at, *averages = step->distances.at;
    for (i64 at = unit * ADAM_UNIT, end = least(at + ADAM_UNIT, *step->count); at < end; at += LANES) {
        i64 some = end - at;
        vf gradient = load_some(gradients + at, some) * scale + trace;
        vf first = load_some(firsts + at, some) * first_decay + gradient;
        vf second = load_some(seconds + at, some) * second_decay + gradient * gradient;
        vf weight = load_some(weights + at, some) - first / (root(second) + epsilon) * rate;
        vf average = load_some(averages + at, some);
        store_some(firsts + at, first, some);
        store_some(seconds + at, second, some);
        store_some(weights + at, weight, some);
        store_some(averages + at, average + (weight - average) * pull, some);
    }
}

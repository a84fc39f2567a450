/* The operations that take one row at a time. */
#pragma once

#include "activations.h"
#include "pack.h"

/* Of the values less `mean`, or of their squares. */
INLINE float sum_over(const float *in, i64 width, float mean, int squared) {
    vf sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    i64 at = 0;
    for (; at + 4 * LANES <= width; at += 4 * LANES)
        UNROLLED for (int i = 0; i < 4; i++) {
            vf v = load(in + at + i * LANES) - mean;
            sums[i] = squared ? fused(v, v, sums[i]) : sums[i] + v;
        }
    for (; at < width; at += LANES) {
        vf v = choose(lanes_from(0) < (int32_t)(width - at), load_some(in + at, width - at) - mean, splat(0));
        sums[0] = squared ? fused(v, v, sums[0]) : sums[0] + v;
    }
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void norm(const Step *step, const float *in, float *out) {
    const i64 width = step->width;
    const float *gain = step->gain, *bias = step->bias;
    float mean = step->centred ? sum_over(in, width, 0, 0) / (float)width : 0;
    float scale = 1 / sqrtf(sum_over(in, width, mean, 1) / (float)width + (float)step->epsilon);
    for (i64 at = 0; at < width; at += LANES) {
        vf v = (load_some(in + at, width - at) - mean) * scale;
        if (gain) v *= load_some(gain + at, width - at);
        if (bias) v += load_some(bias + at, width - at);
        store_some(out + at, v, width - at);
    }
}

/* Turns the pairs that a head's two halves form. `angles` has their cosines, and then their sines. */
static void rotate(const float *angles, i64 half, float *head) {
    for (i64 at = 0; at < half; at += LANES) {
        vf cosine = load_some(angles + at, half - at), sine = load_some(angles + half + at, half - at);
        vf a = load_some(head + at, half - at), b = load_some(head + half + at, half - at);
        store_some(head + at, fused(a, cosine, -(b * sine)), half - at);
        store_some(head + half + at, fused(b, cosine, a * sine), half - at);
    }
}

/* A convolution's input: for each channel, its values in the rows at `index`. A negative one is a row of zeros. */
static int unfold(const Step *step, const int32_t *index, float *out) {
    const i64 width = step->width, taps = step->heads;
    for (i64 tap = 0; tap < taps; tap++) {
        if (index[tap] >= step->source.rows) return OUT_OF_RANGE;
        const float *in = index[tap] < 0 ? NULL : row_of(step->in, index[tap]);
        for (i64 at = 0; at < width; at++) out[at * taps + tap] = in ? in[at] : 0;
    }
    return 0;
}

static int unfold_unit(const Step *step, i64 first, i64 end) {
    int error = 0;
    for (i64 row = first; row < end && !error; row++)
        error = unfold(step, step->index + row * step->heads, row_of(step->out, row));
    return error;
}

static int rows_unit(const Step *step, i64 first, i64 end, float *room) {
    const i64 width = step->width;
    for (i64 row = first; row < end; row++) {
        const i64 indexed = step->index ? step->index[row] : row;
        float *out = row_of(step->out, row);
        if (step->index && (indexed < 0 || indexed >= step->source.rows)) return OUT_OF_RANGE;
        switch (step->kind) {
        case QUANTIZE: quantize_row(row_of(step->in, row), step->gain, width, step->type, out); break;
        case ACTIVATE: deliver(row_of(step->in, row), out, width, step->activation, step->merge); break;
        case NORM:
            for (i64 at = 0; at < step->heads * width; at += width) norm(step, row_of(step->in, row) + at, out + at);
            break;
        case ROTATE:
            for (i64 at = 0; at < step->heads * width; at += width)
                rotate(row_of(step->in, indexed), width / 2, out + at);
            break;
        case GATHER: {
            Rows found;
            int error = fetch_rows(&step->source, indexed, 1, width, room, &found);
            if (error) return error;
            deliver(found.at, out, width, IDENTITY, step->merge);
        }
        }
    }
    return 0;
}

/* Elementwise functions. The polynomials are minimax fits, good to about 1e-7. */
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f

/* For x up to 127. It is exactly 1 at 0, and exactly 0 from -127 down. */
INLINE vf two_to(vf x) {
    x = larger(splat(-127), x);
    vf whole = x + (ROUNDER + 127), rest = x - (whole - (ROUNDER + 127));
    vf p = fused(splat(0.00132647369f), rest, splat(0.00967151657f));
    p = fused(p, rest, splat(0.0555073376f));
    p = fused(p, rest, splat(0.24022242f));
    p = fused(p, rest, splat(0.693146978f));
    return fused(p, rest, splat(1)) * (vf)((vu)whole << 23);
}

INLINE vf sigmoid(vf x) { return 1 / (1 + two_to(smaller(splat(126), x * -LOG2_E))); }

/* max(x, 0) - |x| * tail(|x|), where the logarithm of the normal distribution's tail is a polynomial. */
INLINE vf gelu(vf x) {
    vf t = smaller(splat(6), magnitude(x));
    vf p = fused(splat(2.79811347e-05f), t, splat(-0.000722886878f));
    p = fused(p, t, splat(0.00792235883f));
    p = fused(p, t, splat(-0.0531561368f));
    p = fused(p, t, splat(-0.458971019f));
    p = fused(p, t, splat(-1.1511338f));
    return fused(-t, two_to(fused(p, t, splat(-1))), larger(splat(0), x));
}

INLINE vf activated(vf x, i64 activation) {
    switch (activation) {
    case GELU: return gelu(x);
    case GELU_TANH: return x * sigmoid(x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case RELU: return larger(splat(0), x);
    case SILU: return x * sigmoid(x);
    case SIGMOID: return sigmoid(x);
    case TANH: return fused(splat(2), sigmoid(x + x), splat(-1));
    default: return x;
    }
}

INLINE void deliver_as(const float *in, float *out, i64 count, i64 activation, i64 merge) {
    for (i64 at = 0; at < count; at += LANES) {
        vf v = activated(load_some(in + at, count - at), activation);
        if (merge == ADD) v += load_some(out + at, count - at);
        if (merge == MULTIPLY) v *= load_some(out + at, count - at);
        store_some(out + at, v, count - at);
    }
}

/* Activates `in`, and merges it into `out`. The common cases get loops of their own. */
static void deliver(const float *in, float *out, i64 count, i64 activation, i64 merge) {
    if (activation == IDENTITY && merge == STORE)
        deliver_as(in, out, count, IDENTITY, STORE);
    else if (activation == IDENTITY && merge == ADD)
        deliver_as(in, out, count, IDENTITY, ADD);
    else if (activation == GELU && merge == STORE)
        deliver_as(in, out, count, GELU, STORE);
    else
        deliver_as(in, out, count, activation, merge);
}

/* Turns a chunk of a row, of tokens or of weights, into words of integers and one scale.
 *
 * A word takes the same lane of neighbouring vectors. That reorders a chunk, but alike for both sides of a
 * product. The scales rule out overflow: by Cauchy-Schwarz, no sum exceeds the product of two lengths.
 */
#pragma once

#include "tiles.h"

#define SMALLEST_SCALE 1e-30f /* for a row of zeros */

/* The most for the length of a chunk in int16: rounding adds at most 10, and its square is still under 2^31.
 * And the most for one value, since crossed pairs add two in 16 bits. */
#define INT16_LENGTH 46300.0f
#define INT16_TOP 16380.0f

/* The lengths of the 16 bytes that meet in one narrow sum. Rounding adds at most 2, and 207 * 158 < 2^15. */
#define TOKEN_RUN_LENGTH 204.9f
#define WEIGHT_RUN_LENGTH 155.9f

enum { BLOCK_VECTORS = BLOCK / LANES };

INLINE vu rounded(vf v, vf inverse, int zero) { return (vu)fused(v, inverse, splat(ROUNDER + (float)zero)); }

INLINE void butterflies(vf *v, int count, int bit) {
    UNROLLED for (int i = 0; i < count; i++) if (!(i & bit)) {
        vf a = v[i], b = v[i | bit];
        v[i] = a + b;
        v[i | bit] = a - b;
    }
}

/* A Hadamard matrix over the same lane of all the vectors of a block. */
INLINE void mix_vectors(vf *v) {
    UNROLLED for (int round = 0; round < __builtin_ctz(BLOCK_VECTORS); round++)
        butterflies(v, BLOCK_VECTORS, 1 << round);
}

/* Here the length sets the scale. A little mixing is enough to keep one huge channel under INT16_TOP. */
static float to_int16(const float *in, i64 count, float *out) {
    vf mixed[USUAL_BLOCKS * BLOCK_VECTORS], squares[2] = {splat(0), splat(0)}, top = splat(0);
    for (i64 at = 0; at < count / LANES; at += BLOCK_VECTORS) {
        vf v[BLOCK_VECTORS];
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) v[i] = load(in + (at + i) * LANES);
        mix_vectors(v);
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            mixed[at + i] = v[i];
            squares[i % 2] = fused(v[i], v[i], squares[i % 2]);
            top = larger(top, magnitude(v[i]));
        }
    }
    float length = sqrtf(sum_of(squares[0] + squares[1])), largest = largest_of(top);
    if (length < 1e-15f) length = largest * 20; /* the squares have vanished */
    float by_length = length / INT16_LENGTH, by_top = largest / INT16_TOP;
    float scale = (by_top > by_length ? by_top : by_length) + SMALLEST_SCALE;
    vf inverse = splat(1 / scale);
    for (i64 at = 0; at < count / LANES; at += 2) {
        vu low = rounded(mixed[at], inverse, 0), high = rounded(mixed[at + 1], inverse, 0);
        store(out + at / 2 * LANES, (vf)((low & 0xffff) | high << 16));
    }
    return scale / sqrtf(BLOCK_VECTORS);
}

/* Mixes the same place of every block: by butterflies while their number is even, and then by a reflection.
 * Gives the factor by which a squared length has grown. */
INLINE float mix_blocks(vf *chunk, int blocks) {
    const int even = blocks & -blocks, odd = blocks / even;
    for (int at = 0; at < BLOCK_VECTORS; at++) {
        vf v[INT8_BLOCKS];
        UNROLLED for (int i = 0; i < blocks; i++) v[i] = chunk[i * BLOCK_VECTORS + at];
        if (even > 1) butterflies(v, blocks, 1);
        if (even > 2) butterflies(v, blocks, 2);
        UNROLLED for (int first = 0; first < even; first++) if (odd > 1) {
            vf sum = v[first];
            UNROLLED for (int i = 1; i < odd; i++) sum += v[first + i * even];
            UNROLLED for (int i = 0; i < odd; i++)
                v[first + i * even] = fused(sum, splat(-2.0f / (float)odd), v[first + i * even]);
        }
        UNROLLED for (int i = 0; i < blocks; i++) chunk[i * BLOCK_VECTORS + at] = v[i];
    }
    return (float)even;
}

#define SIGN_IF(lane, bit) ((lane) & (bit) ? -1.0f : 1.0f)
#define SIGN_AT(lane, bits) ((bits) >> (lane) & 1 ? -1.0f : 1.0f)

/* One huge channel would leave a token's others few steps. So a chunk is rotated until all its channels share
 * any outlier: by arbitrary signs, a Hadamard matrix over each block, and a mix of the blocks. The weights get
 * the same rotation, which cancels it. Gives the factor by which the length has grown. */
static float spread(const float *in, i64 blocks, vf *out) {
    const uint64_t signs[2] = {0x41835ef9bc91727fu, 0xa17c81a46b35ac60u};
    for (i64 block = 0; block < blocks; block++) {
        vf v[BLOCK_VECTORS];
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            const uint64_t bits = signs[i * LANES / 64] >> (i * LANES % 64);
            v[i] = load(in + block * BLOCK + i * LANES) * (vf){EACH_LANE(SIGN_AT, bits)};
#define ROUND(bit) v[i] = fused(v[i], (vf){EACH_LANE(SIGN_IF, bit)}, SWAPPED(v[i], bit));
            EACH_BIT(ROUND)
#undef ROUND
        }
        mix_vectors(v);
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) out[block * BLOCK_VECTORS + i] = v[i];
    }
    switch (blocks) {
    case 2: return sqrtf(BLOCK * mix_blocks(out, 2));
    case 3: return sqrtf(BLOCK * mix_blocks(out, 3));
    case 4: return sqrtf(BLOCK * mix_blocks(out, 4));
    case 5: return sqrtf(BLOCK * mix_blocks(out, 5));
    case 6: return sqrtf(BLOCK * mix_blocks(out, 6));
    default: return sqrtf(BLOCK);
    }
}

/* The smallest scale at which the bytes of `v` fit. */
INLINE float byte_scale(const vf *v, i64 vectors, int is_weight) {
    vf top = splat(0), runs = splat(0);
    for (i64 at = 0; at < vectors; at += 4) {
        vf a = magnitude(v[at]), b = magnitude(v[at + 1]), c = magnitude(v[at + 2]), d = magnitude(v[at + 3]);
#ifdef NARROW_SUMS
        /* One instruction adds two products and saturates, so two weights share the range of one. */
        top = larger(top, is_weight ? larger(a + b, c + d) : larger(larger(a, b), larger(c, d)));
        vf low = fused(a, a, b * b), high = fused(c, c, d * d);
        vf both = SHUFFLE(low, high, LOWER, 4) + SHUFFLE(low, high, UPPER, 4);
        both += SWAPPED(both, 2);
        runs = larger(runs, both + SWAPPED(both, 1));
#else
        top = larger(top, larger(larger(a, b), larger(c, d)));
#endif
    }
    /* A value that is not a number has been spread to all the others, so `largest` is none either. */
    float largest = largest_of(top), length = sqrtf(largest_of(runs));
#ifdef NARROW_SUMS
    if (largest < 1e-15f) length = 4 * largest; /* the squares have vanished */
#endif
    float scale = largest / 127, by_runs = length / (is_weight ? WEIGHT_RUN_LENGTH : TOKEN_RUN_LENGTH);
    return (by_runs > scale ? by_runs : scale) + SMALLEST_SCALE;
}

INLINE float to_int8(const float *in, i64 count, int is_weight, float *out) {
    vf v[INT8_BLOCKS * BLOCK_VECTORS];
    float growth = spread(in, count / BLOCK, v), scale = byte_scale(v, count / LANES, is_weight);
    vf inverse = splat(1 / scale);
    for (i64 at = 0; at < count / LANES; at += 4) {
        vu word = rounded(v[at + 3], inverse, is_weight ? 0 : BYTE_ZERO);
        UNROLLED for (int i = 2; i >= 0; i--)
            word = word << 8 | (rounded(v[at + i], inverse, is_weight ? 0 : BYTE_ZERO) & 0xff);
        store(out + at / 4 * LANES, (vf)word);
    }
    return scale / growth;
}

/* `out` may be `in`, or lie before it. Gives the scale. */
static float quantize_chunk(const float *in, const float *gain, i64 count, i64 type, int is_weight, float *out) {
    float copy[INT8_BLOCKS * BLOCK];
    i64 whole = round_up(count, BLOCK);
    if (gain || count < whole) {
        i64 at = 0;
        do {
            vi inside = lanes_from(0) < (int32_t)(count - at);
            vf v = load_some(in + at, count - at), by = gain ? load_some(gain + at, count - at) : splat(1);
            store(copy + at, is_weight ? v / choose(inside, by, splat(1)) : v * by);
        } while ((at += LANES) < whole);
        in = copy;
    }
    if (type != INT8) return to_int16(in, whole, out);
    return is_weight ? to_int8(in, whole, 1, out) : to_int8(in, whole, 0, out);
}

/* What a row or a column adds to its sums, as the bits of a word. */
INLINE float own_correction(const float *words, i64 count, i64 type) {
    vu sum = (vu)splat(0);
#if CROSSED_PAIRS
    for (i64 at = 0; at < count && type != INT8; at += LANES) {
        vu pairs = (vu)load(words + at);
        sum -= dot16((vu)splat(0), pairs, SWAPPED(pairs, 1));
    }
    sum += SWAPPED(sum, 2);
    sum += SWAPPED(sum, 4);
#else
    (void)words, (void)count, (void)type;
#endif
    return ((vf)sum)[0];
}

/* A token's row becomes, for each chunk, its words and then its trailer. */
static void quantize_row(const float *in, const float *gain, i64 inputs, i64 type, float *out) {
    for (i64 at = 0, chunk = chunk_inputs(inputs, type); at < inputs; at += chunk) {
        i64 count = least(chunk, inputs - at), words = words_of(count, type);
        out[words + SCALE] = quantize_chunk(in + at, gain ? gain + at : NULL, count, type, 0, out);
        out[words + CORRECTION] = own_correction(out, words, type);
        out += words + TRAILER;
    }
}

/* The products' inner loops. A tile is up to TILE_ROWS rows by one panel of columns, summed in registers.
 *
 * A panel holds PANEL words for each step of the sum. Each step multiplies them by one word of each row.
 */
#pragma once

#include "vector.h"

#if defined(PATH_avx2_vnni) || defined(PATH_avx512_vnni)
#define VNNI
#endif

/* x86 multiplies unsigned bytes by signed ones, so a row's bytes are offset. A panel's steps of corrections
 * take the offset's share out of the sums again. */
#ifdef X86
#define BYTE_ZERO 128
#else
#define BYTE_ZERO 0
#endif

/* Without VNNI, widening each step's products to 32 bits would take as long as making them. So a run of
 * steps is summed in 16 bits, and `quantize.h` scales the bytes such that no run can overflow. */
#if defined(X86) && !defined(VNNI)
#define NARROW_SUMS
#define RUN 8
#else
#define RUN (INTEGER_BLOCKS * BLOCK / 4)
#endif

/* Winograd's identity, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, trades a multiplication for an
 * addition, which more of an AVX2 core's units can do. The last two terms are a row's and a column's own. */
#ifdef PATH_avx2
#define CROSSED_PAIRS
#define INT16_ROWS 4
#else
#define INT16_ROWS TILE_ROWS
#endif

/* Holds a value to a register. Left alone, compilers reorder integer sums until they spill. */
#if defined(X86) && !defined(EMULATED)
#define PIN(v) __asm__ volatile("" : "+v"(v))
#else
#define PIN(v) (void)0
#endif

/* `sum` plus the products of the two halves of each word, and plus those of its four bytes. */
#if defined(X86)
#if LANES == 16
typedef __m512i native;
#define VNNI_OF(name) _mm512_##name##_epi32
#elif defined(EMULATED)
typedef __m256i native;
#define VNNI_OF(name) _mm256_##name##_epi32
#else
typedef __m256i native;
#define VNNI_OF(name) _mm256_##name##_avx_epi32
#endif
#ifdef VNNI
INLINE vu dot16(vu sum, vu a, vu b) { return (vu)VNNI_OF(dpwssd)((native)sum, (native)a, (native)b); }
INLINE vu dot8(vu sum, vu a, vu b) { return (vu)VNNI_OF(dpbusd)((native)sum, (native)a, (native)b); }
INLINE vu negated8(vu sum) { return -sum; }
#else
INLINE vu dot16(vu sum, vu a, vu b) { return sum + (vu)X86(madd_epi16)((native)a, (native)b); }
INLINE vu dot8(vu sum, vu a, vu b) { return (vu)((vs)sum + (vs)X86(maddubs_epi16)((native)a, (native)b)); }
INLINE vu negated8(vu sum) { return (vu)(-(vs)sum); }
#endif

#elif defined(NEON)
INLINE vu dot16(vu sum, vu a, vu b) {
    int16x4_t halves = vget_low_s16((int16x8_t)a); /* every word of `a` is the same */
    int32x4_t low = vmlal_lane_s16((int32x4_t)sum, vmovn_s32((int32x4_t)b), halves, 0);
    return (vu)vmlal_lane_s16(low, vshrn_n_s32((int32x4_t)b, 16), halves, 1);
}
INLINE vu dot8(vu sum, vu a, vu b) {
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
#ifdef PATH_neon_dot
    return (vu)vdotq_s32((int32x4_t)sum, x, y);
#else
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return (vu)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
INLINE vu negated8(vu sum) { return -sum; }

#else
INLINE vu dot_of(vu sum, vu a, vu b, int bits) {
    UNROLLED for (int up = 0; up < 32; up += bits)
        sum += (vu)(((vi)(a << up) >> (32 - bits)) * ((vi)(b << up) >> (32 - bits)));
    return sum;
}
INLINE vu dot16(vu sum, vu a, vu b) { return dot_of(sum, a, b, 16); }
INLINE vu dot8(vu sum, vu a, vu b) { return dot_of(sum, a, b, 8); }
INLINE vu negated8(vu sum) { return -sum; }
#endif

typedef struct {
    const float *a; /* the first row */
    i64 stride;     /* from row to row; in a tile that is `transposed`, from step to step */
    const float *panel;
    i64 steps;
    float *out; /* the sums, as floats or as integers */
    i64 out_stride;
    uintptr_t ahead, ahead_bytes; /* weights to bring into the cache meanwhile, and how fast to move on */
} ProductTile;

enum { FETCH_STEPS = 32 / PANEL > 4 ? 4 : 32 / PANEL }; /* between two prefetches */

#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
typedef vf Sums[TILE_ROWS][TILE_VECTORS];

INLINE void add_step(Sums sums, int type, int rows, int vectors, const float *a, i64 stride, const float *b) {
    vf columns[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) columns[v] = load(b + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
        vf word = splat(a[r * stride]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (type == FLOAT32) {
                sums[r][v] = fused(word, columns[v], sums[r][v]);
            } else {
                vu sum = (type == INT16 ? dot16 : dot8)((vu)sums[r][v], (vu)word, (vu)columns[v]);
                sums[r][v] = (vf)sum;
            }
        }
        UNROLLED for (int v = 0; v < vectors; v++) if (type != FLOAT32) PIN(sums[r][v]);
    }
}

INLINE void add_steps(Sums sums, int type, int rows, int count, const float *a, const float *b, ProductTile *t) {
    UNROLLED for (int k = 0; k < count; k++) {
        if (k % FETCH_STEPS == 0) __builtin_prefetch((const void *)(t->ahead += t->ahead_bytes), 0, 2);
        add_step(sums, type, rows, TILE_VECTORS, a + k, t->stride, b + k * PANEL);
    }
}

#ifdef CROSSED_PAIRS
INLINE void add_crossed_steps(Sums sums, int rows, const float *a, i64 stride, const float *b) {
    vs b0[TILE_VECTORS], b1[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        b0[v] = (vs)load(b + v * LANES), b1[v] = (vs)load(b + PANEL + v * LANES);
        PIN(b0[v]);
        PIN(b1[v]);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        vs a0 = (vs)splat(a[r * stride]), a1 = (vs)splat(a[r * stride + 1]);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = (vf)dot16((vu)sums[r][v], (vu)(a0 + b1[v]), (vu)(a1 + b0[v]));
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) PIN(sums[r][v]);
    }
}
#endif

INLINE void product_tile(ProductTile t, int type, int rows) {
    const int vectors = TILE_VECTORS;
    const float *a = t.a, *b = t.panel, *end = a + t.steps;
    Sums sums;
#ifdef NARROW_SUMS
    if (type == INT8) {
        vu wide[TILE_ROWS][TILE_VECTORS];
        EACH_SUM wide[r][v] = (vu)splat(0);
        for (; a < end; a += RUN, b += (1 + RUN) * PANEL) {
            EACH_SUM sums[r][v] = load(b + v * LANES);
            add_steps(sums, INT8, rows, RUN, a, b + PANEL, &t);
            EACH_SUM wide[r][v] = dot16(wide[r][v], (vu)sums[r][v], (vu)splat_int(0x10001));
            __asm__("" : "+m"(wide)); /* the registers are for the narrow sums */
        }
        EACH_SUM store(t.out + r * t.out_stride + v * LANES, (vf)wide[r][v]);
        return;
    }
#endif
    EACH_SUM sums[r][v] = type == FLOAT32 ? splat(0) : load(b + v * LANES);
    if (type != FLOAT32) b += PANEL;
#ifdef CROSSED_PAIRS
    if (type == INT16) {
        if (rows > INT16_ROWS) return;
        for (; a < end; a += 8, b += 8 * PANEL)
            UNROLLED for (int k = 0; k < 8; k += 2) {
                if (k % 4 == 0) __builtin_prefetch((const void *)(t.ahead += 2 * t.ahead_bytes), 0, 2);
                add_crossed_steps(sums, rows, a + k, t.stride, b + k * PANEL);
            }
        EACH_SUM sums[r][v] = (vf)((vu)sums[r][v] + (vu)splat(end[r * t.stride + CORRECTION]));
    }
#endif
    for (; end - a >= 4; a += 4, b += 4 * PANEL) add_steps(sums, type, rows, 4, a, b, &t);
    if (type == FLOAT32)
        for (; a < end; a++, b += PANEL) add_step(sums, type, rows, vectors, a, t.stride, b);
    EACH_SUM store(t.out + r * t.out_stride + v * LANES, sums[r][v]);
}

INLINE void attention_tile(ProductTile t, int transposed, int vectors, int rows) {
    Sums sums;
    EACH_SUM sums[r][v] = splat(0);
    const float *a = t.a, *b = t.panel;
    for (i64 k = 0; k < t.steps; k++, a += transposed ? t.stride : 1, b += PANEL)
        add_step(sums, FLOAT32, rows, vectors, a, transposed ? 1 : t.stride, b);
    EACH_SUM store(t.out + r * PANEL + v * LANES, sums[r][v]);
}

/* Defines `name(tile, rows)`, which has a loop of its own for each number of rows. */
#define ROWS_CASE(rows, loop, ...)                                                                            \
    case rows:                                                                                                \
        if (rows <= TILE_ROWS) loop(*tile, __VA_ARGS__, rows <= TILE_ROWS ? rows : 1);                        \
        break;
#define TILE_FUNCTION(name, ...)                                                                              \
    static __attribute__((noinline)) void name(const ProductTile *tile, i64 rows) {                           \
        switch (rows) {                                                                                       \
            ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__)                     \
            ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__)                     \
            ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) ROWS_CASE(9, __VA_ARGS__)                     \
            ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__)                  \
        }                                                                                                     \
    }

typedef void TileFunction(const ProductTile *tile, i64 rows);
TILE_FUNCTION(tile_float32, product_tile, FLOAT32)
TILE_FUNCTION(tile_int16, product_tile, INT16)
TILE_FUNCTION(tile_int8, product_tile, INT8)
TILE_FUNCTION(score_tile, attention_tile, 0, TILE_VECTORS)
TILE_FUNCTION(half_score_tile, attention_tile, 0, TILE_VECTORS / 2)
TILE_FUNCTION(mix_tile, attention_tile, 1, TILE_VECTORS)
TILE_FUNCTION(half_mix_tile, attention_tile, 1, TILE_VECTORS / 2)

/* The rows of the next tile, when `rest` are left. Tiles are even, since one of few rows is slow. */
INLINE i64 next_rows(i64 rest, i64 tile_rows) {
    if (rest > 4 * tile_rows) return tile_rows;
    uint32_t tiles = (uint32_t)(rest + tile_rows - 1) / (uint32_t)tile_rows;
    return ((uint32_t)rest + tiles - 1) / tiles;
}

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
#define RUN (INT8_BLOCKS * BLOCK / 4)
#endif

/* Winograd's identity, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, trades a multiplication for an
 * addition, which more of an AVX2 core's units can do. The last two terms are a row's and a column's own. */
#ifdef PATH_avx2
#define CROSSED_PAIRS 1
#define INT16_ROWS 4
#else
#define CROSSED_PAIRS 0
#define INT16_ROWS TILE_ROWS
#endif

/* Holds a value to a register at that point. Left alone, compilers reorder these loops until they spill. */
#if defined(X86) && !defined(EMULATED)
#define PIN(v) __asm__ volatile("" : "+v"(v))
#define PIN_ADDRESS(at) __asm__ volatile("" : "+r"(at))
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define PIN(v) (void)0
#define PIN_ADDRESS(at) (void)0
#define ADD_PRODUCT(sum, a, b) sum = fused(a, b, sum)
#endif

/* `sum` plus the products of the two halves of each word, and plus those of its four bytes. */
#if defined(X86)
#if LANES == 16
typedef __m512i native;
#define VNNI_OF(name) _mm512_##name##_epi32
#define ENCODING ""
#elif defined(EMULATED)
typedef __m256i native;
#define VNNI_OF(name) _mm256_##name##_epi32
#else
typedef __m256i native;
#define VNNI_OF(name) _mm256_##name##_avx_epi32
#define ENCODING "%{vex%} "
#endif
#ifdef VNNI
INLINE vu dot16(vu sum, vu a, vu b) {
#if defined(__clang__) && !defined(EMULATED) /* it would split the instruction in two */
    __asm__(ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return (vu)VNNI_OF(dpwssd)((native)sum, (native)a, (native)b);
#endif
}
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
    float *out; /* the sums, as floats or as integers. Its rows lie GROUP apart; in attention, PANEL. */
    uintptr_t ahead, ahead_bytes; /* weights to bring into the cache meanwhile, and how fast to move on */
} ProductTile;

enum { GROUP = 128 }; /* columns. A chunk of their panels stays in the L2 cache while the rows pass. */
enum { FETCH_STEPS = 32 / PANEL > 4 ? 4 : 32 / PANEL }; /* between two prefetches */

#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
typedef vf Sums[TILE_ROWS][TILE_VECTORS];

/* Where a tile is in its rows and its panel. Three rows share a pointer, as x86's addresses allow. */
typedef struct {
    const char *thirds[(TILE_ROWS + 2) / 3];
    i64 row_bytes;
    const float *b;
} Place;

INLINE Place place_of(const float *a, i64 stride, int rows, const float *panel) {
    Place place = {.row_bytes = 4 * stride, .b = panel};
    UNROLLED for (int r = 0; r < rows; r += 3) place.thirds[r / 3] = (const char *)(a + r * stride);
    return place;
}

INLINE vf word_at(Place *place, int row, int step) {
    if (row % 3 == 0) PIN_ADDRESS(place->thirds[row / 3]);
    if (row == 0) PIN_ADDRESS(place->row_bytes);
    return splat(*(const float *)(place->thirds[row / 3] + row % 3 * place->row_bytes + 4 * step));
}

INLINE void move_on(Place *place, int rows, i64 words, int steps) {
    UNROLLED for (int r = 0; r < rows; r += 3) place->thirds[r / 3] += 4 * words;
    place->b += steps * PANEL;
}

INLINE void add_step(Sums sums, int type, int rows, int vectors, Place *place, int step) {
    vf columns[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) columns[v] = load(place->b + step * PANEL + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
        vf word = word_at(place, r, step);
        UNROLLED for (int v = 0; v < vectors; v++) {
            vf sum = sums[r][v];
            if (type == FLOAT32)
                ADD_PRODUCT(sum, word, columns[v]);
            else
                sum = (vf)(type == INT16 ? dot16 : dot8)((vu)sum, (vu)word, (vu)columns[v]);
            sums[r][v] = sum;
        }
        UNROLLED for (int v = 0; v < vectors; v++) if (type != FLOAT32) PIN(sums[r][v]);
    }
}

/* Two steps of int16 at once. */
INLINE void add_crossed_steps(Sums sums, int rows, Place *place, int step) {
    vs b0[TILE_VECTORS], b1[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        b0[v] = (vs)load(place->b + step * PANEL + v * LANES);
        b1[v] = (vs)load(place->b + (step + 1) * PANEL + v * LANES);
        PIN(b0[v]);
        PIN(b1[v]);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        vs a0 = (vs)word_at(place, r, step), a1 = (vs)word_at(place, r, step + 1);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = (vf)dot16((vu)sums[r][v], (vu)(a0 + b1[v]), (vu)(a1 + b0[v]));
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) PIN(sums[r][v]);
    }
}

INLINE void add_steps(Sums sums, int type, int rows, int count, Place *place, ProductTile *t) {
    UNROLLED for (int step = 0; step < count; step++) {
        if (step % FETCH_STEPS == 0) __builtin_prefetch((const void *)(t->ahead += t->ahead_bytes), 0, 2);
        if (type != INT16 || !CROSSED_PAIRS)
            add_step(sums, type, rows, TILE_VECTORS, place, step);
        else if (step % 2 == 0)
            add_crossed_steps(sums, rows, place, step);
    }
    move_on(place, rows, count, count);
}

INLINE void product_tile(ProductTile t, int type, int rows) {
    const int vectors = TILE_VECTORS;
    if (type == INT16 && rows > INT16_ROWS) return;
    Place place = place_of(t.a, t.stride, rows, t.panel);
    Sums sums;
    i64 left = t.steps;
#ifdef NARROW_SUMS
    if (type == INT8) { /* the registers are for the narrow sums, and the wide ones stay in memory */
        EACH_SUM store(t.out + r * GROUP + v * LANES, splat(0));
        for (; left; left -= RUN) {
            EACH_SUM sums[r][v] = load(place.b + v * LANES);
            place.b += PANEL;
            add_steps(sums, INT8, rows, RUN, &place, &t);
            PIN_ADDRESS(t.out);
            EACH_SUM {
                float *wide = t.out + r * GROUP + v * LANES;
                store(wide, (vf)dot16((vu)load(wide), (vu)sums[r][v], (vu)splat_int(0x10001)));
            }
        }
        return;
    }
#endif
    EACH_SUM sums[r][v] = type == FLOAT32 ? splat(0) : load(place.b + v * LANES);
    if (type != FLOAT32) place.b += PANEL;
    for (; left >= 4; left -= 4) add_steps(sums, type, rows, 4, &place, &t);
    for (; left && type == FLOAT32; left--) add_steps(sums, type, rows, 1, &place, &t);
    if (type == INT16 && CROSSED_PAIRS) EACH_SUM sums[r][v] = (vf)((vu)sums[r][v] + (vu)word_at(&place, r, CORRECTION));
    EACH_SUM store(t.out + r * GROUP + v * LANES, sums[r][v]);
}

INLINE void attention_tile(ProductTile t, int transposed, int vectors, int rows) {
    Sums sums;
    EACH_SUM sums[r][v] = splat(0);
    Place place = place_of(t.a, transposed ? 1 : t.stride, rows, t.panel);
    for (i64 left = t.steps; left; left--) {
        add_step(sums, FLOAT32, rows, vectors, &place, 0);
        move_on(&place, rows, transposed ? t.stride : 1, 1);
    }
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

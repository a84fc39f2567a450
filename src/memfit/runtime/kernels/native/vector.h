/* The vector layer: all that differs between instruction sets, but for the products' inner loops.
 *
 * The build defines one PATH_* name. The compiler's own vector types give arithmetic and comparisons.
 */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#if defined(PATH_avx512) || defined(PATH_avx512_vnni)
#define X86(name) _mm512_##name
#define LANES 16
#define TILE_ROWS 12
#define TILE_VECTORS 2
#elif defined(PATH_avx2) || defined(PATH_avx2_vnni)
#define X86(name) _mm256_##name
#define LANES 8
#define TILE_ROWS 6
#define TILE_VECTORS 2
#elif defined(PATH_neon) || defined(PATH_neon_dot)
#define NEON
#define LANES 4
#define TILE_ROWS 5
#define TILE_VECTORS 4
#else
#define LANES 4
#define TILE_ROWS 4
#define TILE_VECTORS 2
#endif
#define PANEL (LANES * TILE_VECTORS) /* the columns of a tile */

#if defined(X86) && defined(EMULATED) /* for the tests, on a CPU that lacks these instructions */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16 /* SIMDe 0.7 gives this name the wrong arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#elif defined(X86)
#include <immintrin.h>
#elif defined(NEON)
#include <arm_neon.h>
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vs __attribute__((vector_size(4 * LANES)));

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define UNROLLED PRAGMA(clang loop unroll(full))
#else
#define UNROLLED PRAGMA(GCC unroll 32)
#endif

#if LANES == 4
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define EACH_LANE(f, x)                                                                                       \
    f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), f(8, x), f(9, x), f(10, x),       \
        f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#endif
/* Runs `f(bit)` for each bit of a lane's number. */
#if LANES == 4
#define EACH_BIT(f) f(1) f(2)
#elif LANES == 8
#define EACH_BIT(f) f(1) f(2) f(4)
#else
#define EACH_BIT(f) f(1) f(2) f(4) f(8)
#endif

#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (vi){EACH_LANE(f, x)})
#endif
#define SAME(lane, x) (x)
#define PLUS(lane, x) ((lane) + (x))
#define PARTNER(lane, bit) ((lane) ^ (bit))
#define LOWER(lane, bit) ((lane) & (bit) ? LANES + (lane) - (bit) : (lane))
#define UPPER(lane, bit) ((lane) & (bit) ? LANES + (lane) : (lane) + (bit))
#define SWAPPED(v, bit) SHUFFLE(v, v, PARTNER, bit)

INLINE vf splat(float x) { return (vf){EACH_LANE(SAME, x)}; }
INLINE vi splat_int(int32_t x) { return (vi){EACH_LANE(SAME, x)}; }
INLINE vi lanes_from(int32_t x) { return (vi){EACH_LANE(PLUS, 0)} + x; }
INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf magnitude(vf v) { return (vf)((vi)v & 0x7fffffff); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
INLINE vf load(const float *at) { return *(const unaligned *)at; }
INLINE void store(float *at, vf v) { *(unaligned *)at = v; }

/* Of the first `count` lanes, if those are fewer than all. The others are zeros. */
INLINE vf load_some(const float *at, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return load(at);
    float some[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++)
        if (lane < count) some[lane] = at[lane];
    return load(some);
}

INLINE void store_some(float *at, vf v, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(at, v);
        return;
    }
    float some[LANES];
    store(some, v);
    for (int lane = 0; lane < LANES; lane++)
        if (lane < count) at[lane] = some[lane];
}

/* `larger` and `smaller` give `b` if it is not a number, so that a broken model shows in its results. */
#if defined(X86)
INLINE vf fused(vf a, vf b, vf sum) { return X86(fmadd_ps)(a, b, sum); }
INLINE vf larger(vf a, vf b) { return X86(max_ps)(a, b); }
INLINE vf smaller(vf a, vf b) { return X86(min_ps)(a, b); }
INLINE vf root(vf v) { return X86(sqrt_ps)(v); }
#elif defined(NEON)
INLINE vf fused(vf a, vf b, vf sum) { return vfmaq_f32(sum, a, b); }
INLINE vf larger(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vf smaller(vf a, vf b) { return vminq_f32(a, b); }
INLINE vf root(vf v) { return vsqrtq_f32(v); }
#else
INLINE vf fused(vf a, vf b, vf sum) { return a * b + sum; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vf root(vf v) { return (vf){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])}; }
#endif

INLINE float sum_of(vf v) {
#define ROUND(bit) v += SWAPPED(v, bit);
    EACH_BIT(ROUND)
#undef ROUND
    return v[0];
}

INLINE float largest_of(vf v) {
#define ROUND(bit) v = larger(v, SWAPPED(v, bit));
    EACH_BIT(ROUND)
#undef ROUND
    return v[0];
}

INLINE void transpose(vf v[LANES]) {
#define ROUND(bit)                                                                                            \
    UNROLLED for (int i = 0; i < LANES; i++) if (!(i & bit)) {                                                \
        vf a = v[i], b = v[i | bit];                                                                          \
        v[i] = SHUFFLE(a, b, LOWER, bit);                                                                     \
        v[i | bit] = SHUFFLE(a, b, UPPER, bit);                                                               \
    }
    EACH_BIT(ROUND)
#undef ROUND
}

/* Adding this rounds a small float to an integer, which is then in the low bits of the sum. */
#define ROUNDER 12582912.0f

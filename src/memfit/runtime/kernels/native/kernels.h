/* What Python hands to the kernels. `library.py` mirrors these declarations.
 *
 * A program is a list of steps, and a step is a number of units that may run in any order, on any thread. A
 * row's result never depends on the other rows, nor on how a step is cut into units. Nothing is allocated.
 */
#pragma once

#include <stdint.h>

typedef int64_t i64;

enum { PRODUCT, PACK, QUANTIZE, NORM, ACTIVATE, ROTATE, GATHER, ATTEND, UNFOLD, RECUR, RECUR_BACK, ADAM };
enum { FLOAT32, INT16, INT8, FINE_INT16 }; /* the last has a scale for each block */
enum { STORED_F32, STORED_F16, STORED_BF16 };
enum { IDENTITY, GELU, GELU_TANH, RELU, SILU, SIGMOID, TANH };
enum { STORE, ADD, MULTIPLY }; /* how a result meets what its place holds */
enum { CUT_SHORT = -1, OUT_OF_RANGE = -2 }; /* errors, besides errno's */

typedef struct {
    float *at;
    i64 stride; /* in floats */
} Rows;

/* A matrix as it is stored. */
typedef struct Source {
    i64 file; /* a descriptor; if it is negative, `offset` is an address */
    i64 offset, row_bytes, rows, stored;
    /* A pickle's tensor may have any strides. `step_bytes` is from a value to the next of its row. */
    i64 step_bytes, is_scattered;
    /* An adapter adds `scale` times the product of two `factors`, which have `rank` columns and `rank` rows. */
    i64 rank;
    double scale;
    const struct Source *factors;
} Source;

/* Some consecutive queries of one text. The text's rows lie `step` apart. */
typedef struct {
    int32_t key_row, step, length;
    int32_t query_row, first, count; /* `first` is the position in the text of the query at `query_row` */
} Piece;

/* learning.h says how the last three kinds use the fields. */
typedef struct {
    i64 kind;
    i64 beside;       /* it needs nothing from the step before, and may start before that one ends */
    const i64 *count; /* of rows; for ATTEND, of pieces */
    Rows in, out;
    i64 width; /* of a row of `in`, or of a head */
    i64 heads; /* NORM, ROTATE and ATTEND. UNFOLD: the rows that become one */
    i64 type, activation, merge;
    const float *bias;
    /* GATHER: the row of `source` for each row. ROTATE: that of `in`, the angles. UNFOLD: `heads` of `in`.
     * ATTEND: the row of the position keys and queries, by the query's position minus the key's. */
    const int32_t *index;
    Source source;
    /* PRODUCT and PACK. A product with no `packed` streams its `source`. */
    float *packed;
    /* NORM. In integers, a token's channels are multiplied by `gain`, and the weights' are divided by it. */
    const float *gain;
    i64 centred;
    double epsilon;
    /* ATTEND. `bias` is added by key. */
    Rows key, value;
    const Piece *pieces;
    i64 key_heads, before, after;
    double scale;
    Rows distances; /* for each head, by the query's position minus the key's */
    Rows position_keys, position_queries; /* which the text's queries meet, and which its keys meet */
} Step;

/* A loader's column. Without `edges`, every row has as many items as the batch is wide. */
typedef struct {
    const void *values;
    const i64 *edges; /* where each row starts among the items, and then where the last ends */
    const uint8_t *nulls;
    i64 type, rows, items;
    i64 item; /* the values in one */
    i64 pad, pads_left;
} Column;

/* All that is compiled once for each instruction set. */
typedef struct {
    i64 (*units)(const Step *step, i64 threads);
    int (*work)(const Step *step, i64 unit, i64 threads, float *room);
    /* The rows of `source` that a unit reads. */
    void (*reads)(const Step *step, i64 unit, i64 threads, i64 *first, i64 *count);
    i64 (*packed_floats)(i64 outputs, i64 inputs, i64 type);
    i64 (*product_room)(i64 inputs, i64 type, i64 streamed);
    i64 (*attention_room)(i64 width, i64 relative);
    int (*collate)(const Column *column, const i64 *rows, i64 count, i64 width, char *out);
} Path;

int read_bytes(i64 file, i64 offset, i64 size, void *out);

#define INLINE static inline __attribute__((always_inline))

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts_of(i64 whole, i64 part) { return (whole + part - 1) / part; }
INLINE i64 round_up(i64 count, i64 multiple) { return parts_of(count, multiple) * multiple; }
INLINE float *row_of(Rows rows, i64 row) { return rows.at + row * rows.stride; }

/* A product's sums are made a chunk of its inputs at a time. In integers, each chunk has a scale of its own,
 * and is padded to whole blocks. */
enum { BLOCK = 128, USUAL_BLOCKS = 3, INT8_BLOCKS = 6, PIECE_QUERIES = 256 };

INLINE i64 chunk_inputs(i64 inputs, i64 type) {
    i64 blocks = parts_of(inputs, BLOCK);
    i64 longest = type == INT8 ? INT8_BLOCKS : type == FINE_INT16 ? 1 : USUAL_BLOCKS;
    return BLOCK * parts_of(blocks, parts_of(blocks, longest));
}

/* What follows the words of a token's chunk of integers. */
enum { SCALE, CORRECTION, TRAILER };

/* A word is 32 bits: one float, two 16-bit integers or four bytes. */
INLINE i64 words_of(i64 inputs, i64 type) {
    return type == FLOAT32 ? inputs : round_up(inputs, BLOCK) / (type == INT8 ? 4 : 2);
}

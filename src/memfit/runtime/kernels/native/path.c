/* The kernels for one instruction set. The build compiles this file once for each, and names it in PATH. */

#include "attention.h"
#include "collate.h"
#include "learning.h"
#include "product.h"
#include "rows.h"

enum { ROWS_A_UNIT = 32 };

static i64 units(const Step *step, i64 threads) {
    switch (step->kind) {
    case PRODUCT: {
        Grid grid = grid_of(step, threads);
        return grid.across * grid.down;
    }
    case PACK: return parts_of(step->source.rows, pack_unit_columns(step));
    case ATTEND: return *step->count * step->heads;
    case RECUR:
    case RECUR_BACK: return 1;
    case ADAM: return parts_of(*step->count, ADAM_UNIT);
    default: return least(*step->count, round_up(parts_of(*step->count, ROWS_A_UNIT), threads));
    }
}

static int work(const Step *step, i64 unit, i64 threads, float *room) {
    switch (step->kind) {
    case PRODUCT: return product_unit(step, unit, threads, room);
    case PACK: return pack_unit(step, unit, room);
    case ATTEND: attention_unit(step, unit, room); return 0;
    case RECUR: recur(step); return 0;
    case RECUR_BACK: recur_back(step); return 0;
    case ADAM: adam_unit(step, unit); return 0;
    default: {
        i64 rows = *step->count, parts = units(step, threads);
        i64 first = rows * unit / parts, end = rows * (unit + 1) / parts;
        return step->kind == UNFOLD ? unfold_unit(step, first, end) : rows_unit(step, first, end, room);
    }
    }
}

const Path PATH = {units, work, product_reads, packed_floats, product_room, attention_room, collate};

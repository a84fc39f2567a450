"""How much the kernels work on at once."""

from memfit.models.families.spec import AttentionSpec, EncoderSpec

# Rows in one matrix product. At 512, products on unpacked weights are within 5% of their best rate.
TILE_TOKENS = 512
PADDING_FLOATS = 16

# Queries scored at once. With fewer, laying out the keys again costs more; with more, so do the scores that
# a mask then hides.
_QUERIES, _CAUSAL_QUERIES, _LOCAL_QUERIES = 256, 128, 64
_LONG_SCORES = 1 << 21  # of one head, over a long text


def row_stride(width: int) -> int:
    """Of the rows that enter a float32 product, and so of its weights' rows; the rest of each is zeros.

    The kernel reads a dozen rows side by side. If they lie a multiple of 4 KiB apart, they all want one set
    of the L1 cache, and the product takes a quarter longer.
    """
    return width if width % 1024 else width + PADDING_FLOATS


def is_by_head(kind: AttentionSpec, length: int) -> bool:
    """Whether a query sees so many keys that they are scored a head at a time."""
    local = kind.before is not None and kind.after is not None
    return length > TILE_TOKENS and not (local and (kind.before or 0) + (kind.after or 0) <= TILE_TOKENS)


def queries_at_once(spec: EncoderSpec, kind: AttentionSpec, length: int) -> int:
    """It depends on the text alone, so that its sums are made in one order whatever its batch-mates."""
    if is_by_head(kind, length):
        rows = min(_QUERIES, max(_LOCAL_QUERIES, _LONG_SCORES // length))
        return max(1, rows * spec.key_heads // spec.heads)
    if kind.before is not None:
        return _LOCAL_QUERIES
    return _QUERIES if kind.after is None else _CAUSAL_QUERIES


def score_floats(spec: EncoderSpec, kind: AttentionSpec, longest: int) -> int:
    """The most scores that are held at once, for texts of up to `longest` tokens."""
    # A tile's texts have as many keys as queries, and at most a tile of them in all.
    short = spec.heads * TILE_TOKENS * min(queries_at_once(spec, kind, 1), longest)
    if longest <= TILE_TOKENS:
        return short
    group = spec.heads // spec.key_heads
    if is_by_head(kind, longest):
        usual = min(_LONG_SCORES, _QUERIES * longest)
        return max(short, usual, max(_LOCAL_QUERIES, group) * longest)
    keys = _LOCAL_QUERIES + (kind.before or 0) + (kind.after or 0)
    return max(short, spec.heads * _LOCAL_QUERIES * keys)

"""Punctuation is a word of its own, whatever the tokenizer."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import memfit

PLACES = {
    "The office (Berlin) closed.": ["Berlin"],
    "in Paris, then": ["Paris"],
    '"Paris"/Berlin: go\nParis': ["Paris", "Berlin", "Paris"],
    "(Paris) and «Berlin»!": ["Paris", "Berlin"],
}


def tagger(folder, pieces, tagged, splitter, **keys):
    """A tagger that gives B-LOC to the tokens in `tagged` and O to the rest, wherever they stand."""
    letters = sorted(set("".join(PLACES)) | {"▁", "Ġ", "Ċ"})
    library = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("<unk>", *letters, *pieces)], 0))
    library.pre_tokenizer = splitter
    transformers.PreTrainedTokenizerFast(tokenizer_object=library, unk_token="<unk>").save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=library.get_vocab_size(), id2label={0: "O", 1: "B-LOC"}, **sizes, **keys
    )
    model = transformers.BertForTokenClassification(config)
    with torch.no_grad():
        for name, values in model.named_parameters():
            values.fill_(name.endswith("LayerNorm.weight"))
        table = model.bert.embeddings.word_embeddings.weight
        table[:, 0] = -1
        table[[library.token_to_id(piece) for piece in tagged], 0] = 1
        model.classifier.weight[1, 0] = 1
    model.save_pretrained(folder)
    return folder


def places(model):
    with memfit.load(model, threads=1) as predictor:
        found = list(predictor.predict(list(PLACES)))
    for text, entities in zip(PLACES, found, strict=True):
        assert all(text[one["start"] : one["end"]] == one["text"] for one in entities)
    return [[one["text"] for one in entities] for entities in found]


_AT_SPACES = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
_FIRSTS = ("Ber", "▁Ber", "Par", "▁Par")


@pytest.mark.parametrize(
    ("splitter", "joined"),
    [(_AT_SPACES, ()), (_AT_SPACES, ("▁(Par", "/Ber")), (pre_tokenizers.Metaspace(split=False), ())],
    ids=["as XLM-R", "with marks inside tokens", "as Llama"],
)
def test_a_mark_is_no_part_of_a_word(tmp_path, splitter, joined):
    firsts = (*_FIRSTS, *joined)
    assert places(tagger(tmp_path, (*firsts, "lin", "is", "▁("), firsts, splitter)) == list(PLACES.values())


def test_a_tagger_that_memfit_trained_gets_the_tokens_that_it_saw(tmp_path):
    model = tagger(tmp_path, (*_FIRSTS, "lin", "is"), ("▁Ber", "▁Par"), _AT_SPACES, split_into_words=True)
    assert places(model) == list(PLACES.values())

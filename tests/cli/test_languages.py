import pytest
import transformers

from safeops import InputError
from safeops._core.calls import transformers_version
from safeops.cli._languages import choose_languages
from tests.evaluation.models import build, tokenizer

pytestmark = pytest.mark.cpu_only


@pytest.mark.skipif(transformers_version() < (5,), reason="these tokenizers need a SentencePiece file")
@pytest.mark.parametrize(
    ("kind", "config", "source", "target", "option"),
    [
        ("NllbTokenizer", "M2M100Config", "deu_Latn", "fra_Latn", "forced_bos_token_id"),
        ("MBart50Tokenizer", "MBartConfig", "de_DE", "fr_XX", "forced_bos_token_id"),
        ("MBartTokenizer", "MBartConfig", "de_DE", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_language_tokens(kind, config, source, target, option):
    model, words = build("bart"), getattr(transformers, kind)()
    model.config = getattr(transformers, config)()
    assert choose_languages(model, words, source, target) == {option: words.convert_tokens_to_ids(target)}
    assert source in words.convert_ids_to_tokens(words("")["input_ids"])
    assert target in words.convert_ids_to_tokens(words(text_target="")["input_ids"])
    for codes in (("fr", None), (None, "fr")):
        with pytest.raises(InputError, match=f"'fr' is not one .* such as {target}"):
            choose_languages(model, words, *codes)


def test_a_language_prefix_as_marian_has_it():
    words = tokenizer()
    words.add_tokens([">>fra<<", ">>ita<<"])
    assert choose_languages(build("bart"), words, None, "ita") == {"prefix": ">>ita<< "}
    with pytest.raises(InputError, match="Leave --source-lang out"):
        choose_languages(build("bart"), words, "eng", "ita")

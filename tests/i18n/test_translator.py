import string

import pytest
from babel.messages.pofile import read_po

from support.translations import SOURCE_DIRECTORY, extract_messages
from trapd.i18n import LocalizedError, Translator, format_count


@pytest.fixture(scope="module")
def chinese_messages():
    with (SOURCE_DIRECTORY / "i18n/zh.po").open("rb") as po_file:
        return [message for message in read_po(po_file, abort_invalid=True) if message.id]


def find_placeholders(text):
    return {name for _, name, _, _ in string.Formatter().parse(text) if name}


def test_catalog_has_exactly_the_messages_in_source(chinese_messages):
    assert {message.id for message in chinese_messages} == set(extract_messages())


def test_translations_have_same_placeholders_as_msgids(chinese_messages):
    for message in chinese_messages:
        msgid = message.id[1] if message.pluralizable else message.id
        translation = message.string[0] if message.pluralizable else message.string
        assert translation, msgid
        assert not message.fuzzy, msgid
        assert find_placeholders(translation) == find_placeholders(msgid), msgid


@pytest.mark.parametrize(("language", "expected"), [("en", "In use: {0}"), ("zh", "当前模型：{0}")])
def test_translator_fills_placeholder_once(language, expected):
    assert Translator(language)("In use: {model}", model="{0}") == expected


def test_translator_falls_back_to_msgid():
    assert Translator("zh")("Not in the catalog: {name}", name="x") == "Not in the catalog: x"


@pytest.mark.parametrize(
    ("language", "count", "expected"),
    [
        ("en", 0, "Draw 0 insects"),
        ("en", 1, "Draw 1 insect"),
        ("en", 2, "Draw 2 insects"),
        ("zh", 1, "随机抽取 1 头"),
        ("zh", 2, "随机抽取 2 头"),
    ],
)
def test_ngettext_selects_plural_form(language, count, expected):
    assert Translator(language).ngettext("Draw {count} insect", "Draw {count} insects", count) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((0, "stop"), "0 stops"), ((1, "stop"), "1 stop"), ((2, "entry", "entries"), "2 entries")],
)
def test_format_count_selects_plural_form(arguments, expected):
    assert format_count(*arguments) == expected


def test_localized_error_translates_lazy_values():
    error = LocalizedError("Why: {causes}.", causes=lambda _: _("rain"))
    assert str(error) == "Why: rain."
    assert error.translate(Translator("zh")) == "原因：降雨。"

"""Translation with gettext. The English text is the msgid, and `{name}` marks a placeholder."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from gettext import GNUTranslations, NullTranslations
from importlib import resources
from typing import Literal, get_args

from trapd.core.labels import Taxonomy
from trapd.errors import TrapdError

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = get_args(Language)


@dataclass(frozen=True)
class Translator:
    """Translates messages into one language. By convention, an instance is named `_`."""

    language: Language = "en"
    # Returns the names of the labels and groups that are not built in.
    get_taxonomy: Callable[[], Taxonomy] = field(default=dict, compare=False)

    def with_taxonomy(self, taxonomy: Taxonomy) -> "Translator":
        return replace(self, get_taxonomy=lambda: taxonomy)

    def __call__(self, msgid: str, /, **values: object) -> str:
        """Return the translation of `msgid`, with its placeholders filled from `values`."""
        return _load_translations(self.language).gettext(msgid).format(**values)

    def ngettext(self, singular: str, plural: str, count: int, /, **values: object) -> str:
        """Return the translated form that agrees with `count`, which also fills `{count}`."""
        message = _load_translations(self.language).ngettext(singular, plural, count)
        return message.format(count=count, **values)


# A message that is translated on display, because each reader has their own language.
LazyMessage = Callable[[Translator], str]


class LocalizedError(TrapdError):
    """An error that can be displayed in the reader's language. A value may be a `LazyMessage`."""

    def __init__(self, msgid: str, /, **values: object) -> None:
        self.msgid = msgid
        self.values = values
        super().__init__(self.translate(Translator()))

    def translate(self, _: Translator) -> str:
        values = {name: value(_) if callable(value) else value for name, value in self.values.items()}
        return _(self.msgid, **values)


def gettext_noop(msgid: str) -> str:
    """Mark `msgid` for extraction and return it unchanged, to be translated later."""
    return msgid


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return "1 stop" or "2 stops", for text that is only shown in English."""
    if count == 1:
        return f"{count} {singular}"
    return f"{count} {plural or singular + 's'}"


@cache
def _load_translations(language: Language) -> NullTranslations:
    """Compile the language's .po file in memory, so that no build step produces .mo files."""
    if language == "en":
        return NullTranslations()
    # Importing Babel takes about 65 ms, which a process that only uses English does not pay.
    from babel.messages.mofile import write_mo
    from babel.messages.pofile import read_po

    with (resources.files(__name__) / f"{language}.po").open("rb") as po_file:
        catalog = read_po(po_file)
    mo_file = io.BytesIO()
    write_mo(mo_file, catalog)
    mo_file.seek(0)
    return GNUTranslations(mo_file)

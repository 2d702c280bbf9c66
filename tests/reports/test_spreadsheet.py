import csv
import io

import openpyxl
from hypothesis import given
from hypothesis import strategies as st

from trapd.reports.spreadsheet import Table, encode_csv, encode_xlsx

formula_like_texts = st.builds(
    str.__add__,
    st.sampled_from(["", "=", "+", "-", "@", " =", "{=", "http://"]),
    st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1),
)
arbitrary_labels = st.text(
    st.characters(exclude_categories=["Cs"]) | st.sampled_from("\U0001f41b\uffff\0'"),
    min_size=1,
    max_size=100,
)


def load_workbook_with_two_copies(text):
    table = Table(text, [text], [[text]])
    return openpyxl.load_workbook(io.BytesIO(encode_xlsx([table, table])))


@given(formula_like_texts)
def test_xlsx_stores_text_as_plain_string(text):
    sheet = load_workbook_with_two_copies(text).worksheets[1]
    assert [(cell.value, cell.data_type, cell.hyperlink) for (cell,) in sheet] == [(text, "s", None)] * 2


@given(formula_like_texts)
def test_csv_escapes_formula_prefix(text):
    content = encode_csv(Table(text, [text], [[text]])).decode("utf-8-sig")
    for (cell,) in csv.reader(io.StringIO(content)):
        assert cell in (text, f"'{text}")
        assert cell.strip()[0] not in "=+-@"


@given(arbitrary_labels)
def test_any_label_gives_valid_unique_sheet_names(label):
    assert len(load_workbook_with_two_copies(label).sheetnames) == 2

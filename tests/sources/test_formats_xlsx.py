"""Workbooks in and out."""

import datetime
import zipfile

import openpyxl
import pytest
import xlsxwriter
from project import rows
from reading import rows_seen

import batchrun
from batchrun.sinks import xlsx

TABLE = [["id", "text"], ["007", "NA"], ["8", "Zürich"]]
CLEAN = [{"id": "007", "text": "NA"}, {"id": "8", "text": "Zürich"}]


def workbook(**sheets):
    with xlsxwriter.Workbook("in.xlsx") as book:
        for name, table in sheets.items():
            sheet = book.add_worksheet(name)
            for number, cells in enumerate(table):
                sheet.write_row(number, 0, cells)
            if name == "hidden":
                sheet.hide()
    return "in.xlsx"


@pytest.mark.parametrize("from_1904", [False, True])
def test_cells_are_what_the_person_sees(project, from_1904):
    day = datetime.datetime(2024, 1, 2)
    cells = [
        (42.0, "General", "42"),
        (0.30000000000000004, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (1e20, "General", "100000000000000000000"),
        (4006381333931, "0", "4006381333931"),
        (501, "00000", "00501"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (7, '"INV-"0000', "INV-0007"),
        (1234.5, '"$"#,##0.00;[Red]-"$"#,##0.00', "1234.50"),
        (-1.2345, "0.00", "-1.2345"),
        (1200, "#,##0", "1200"),
        (0.07, "0%", "7%"),
        (0.125, "0.00%", "12.50%"),
        (12345, "0.00E+00", "12345"),
        (day, "dd/mm/yyyy", "2024-01-02"),
        (day, "m/d/yy h:mm", "2024-01-02T00:00:00"),
        (day.replace(hour=15, second=7), "d mmm", "2024-01-02T15:00:07"),
        (0.5, "h:mm AM/PM", "12:00:00"),
        (1.5, "[h]:mm", "36:00:00"),
        (True, "General", "TRUE"),
        (" a\r\nb\x01 _x0041_ ", "@", " a\r\nb\x01 _x0041_ "),
    ]
    with xlsxwriter.Workbook("in.xlsx", {"date_1904": from_1904}) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "cell")
        for number, (value, code, _) in enumerate(cells, 1):
            sheet.write(number, 0, value, book.add_format({"num_format": code}))
        sheet.write_rich_string(len(cells) + 1, 0, "part ", book.add_format({"bold": True}), "bold")
    assert [row["cell"] for row in rows_seen("in.xlsx")] == [*(seen for *_, seen in cells), "part bold"]


def test_a_formula_gives_its_saved_result_or_says_that_it_has_none(project):
    with xlsxwriter.Workbook("in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "cell")
        for number, result in enumerate([2, "text", "#N/A", 0], 1):  # 0 is XlsxWriter's stand-in
            sheet.write_formula(number, 0, "=1+1", None, result)
    *saved, unsaved = rows_seen("in.xlsx")
    assert [row["cell"] for row in saved] == ["2", "text", "#N/A"]
    assert unsaved.startswith("row 5: the formula in A5 has no saved result")

    book = openpyxl.Workbook()
    for cells in (["id", "sum"], [1, "=1+1"]):
        book.active.append(cells)
    book.save("in.xlsx")
    with pytest.raises(batchrun.UsageError, match="formula in B2 has no saved result"):
        rows_seen("in.xlsx")


@pytest.mark.parametrize(
    "table",
    [
        [["Ticket export"], [], *TABLE],
        [[], [], *TABLE],
        [["Ticket export"], [], *(["", "", *cells] for cells in TABLE)],
        [[" id ", "text", " "], TABLE[1], [], ["", " "], TABLE[2]],
    ],
)
def test_titles_and_blank_rows_are_passed_over(project, table):
    assert rows_seen(workbook(empty=[], data=table, hidden=TABLE)) == CLEAN


def test_a_title_right_above_the_header_names_the_setting(project):
    path = workbook(data=[["Ticket export"], *TABLE])
    with pytest.raises(batchrun.UsageError, match=r"input\.header_line=2"):
        rows_seen(path)
    assert rows_seen(path, header_line=2) == CLEAN
    assert rows_seen(path, header_line=3, columns=["id", "text"]) == CLEAN


def test_empty_cells_are_empty_text_in_a_long_sheet(project):
    table = [[str(number), "", "x" * (number % 2)] for number in range(600)]
    expected = [dict(zip("abc", cells, strict=True)) for cells in table]
    assert rows_seen(workbook(data=[list("abc"), *table])) == expected


def test_several_filled_sheets_need_a_choice(project):
    path = workbook(Notes=[["Read me"]], Tickets=TABLE)
    with pytest.raises(batchrun.UsageError, match=r"2 filled sheets: 'Notes', 'Tickets'.*input\.sheet"):
        rows_seen(path)
    with pytest.raises(batchrun.UsageError, match="Did you mean 'Tickets'"):
        rows_seen(path, sheet="Ticket")
    assert rows_seen(path, sheet="tickets") == CLEAN


def test_a_cut_off_sheet_and_a_bomb_are_refused(project):
    with zipfile.ZipFile(workbook(data=TABLE)) as whole, zipfile.ZipFile("cut.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name).partition(b'<row r="3"')[0])
    with pytest.raises(batchrun.UsageError, match="cannot be read as an xlsx workbook"):
        rows_seen("cut.xlsx")
    with zipfile.ZipFile("in.xlsx", "a") as bomb:
        bomb.writestr("xl/more.xml", "")
        bomb.getinfo("xl/more.xml").file_size = 10**9
    with pytest.raises(batchrun.UsageError, match="unpacks to more than the limit"):
        rows_seen("in.xlsx")


def test_nothing_in_a_written_workbook_is_live_or_retyped(project):
    texts = ["=1+1", "{=A1}", "https://example.com", "007", "1e5", " a\nb ", "<r><t>x</t></r>"]
    output = {"n": 3, "long": 2**62 + 1, "ok": True, "tags": ["a"]}
    batchrun.run(lambda row: output, [{"=head": text} for text in texts], output="out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in sheet["A"]] == [
        (text, "s", None) for text in ["=head", *texts]
    ]
    assert [cell.value for cell in sheet[2]][1:7] == [3, str(2**62 + 1), True, '["a"]', "succeeded", 1]


def test_text_that_xml_cannot_hold_reads_back(project):
    texts = ["a\r\nb\x00\x1b[31m\uffff", "_x0041_ _x005F_x0041_ _x0041\x01", "&amp; ]]>"]
    batchrun.run(lambda row: 1, [{"text": text} for text in texts], output="out.xlsx")
    assert [row["text"] for row in rows_seen("out.xlsx")] == texts


def test_an_answer_too_long_for_a_cell_says_that_it_is_cut(project):
    batchrun.run(lambda row: "😀" * 20_000, rows(1), output="out.xlsx")
    cell = openpyxl.load_workbook("out.xlsx").active["C2"].value
    assert len(cell.encode("utf-16-le")) <= 2 * 32_767
    assert cell.endswith("😀 [cut: 20,000 characters in all; export to .jsonl for the whole text]")


def test_an_input_cell_too_long_for_the_output_is_refused_before_any_call(project):
    project.input([*rows(1), {"id": "1", "text": "x" * 32_768}])
    project.code("def task(row): ran(row['id']); return 1")
    project.job()
    assert "'text' in row 2 is longer" in project.cli("run", "-o", "out.xlsx", code=2).stderr
    assert (project.json("list"), project.ran()) == ([], {})
    project.run("--limit", 1)
    assert "cannot hold this batch" in project.cli("resume", "-o", "out.xlsx", code=2).stderr
    assert project.ran() == {"0": 1}


def test_more_rows_than_a_sheet_holds_are_refused(project, monkeypatch):
    monkeypatch.setattr(xlsx, "SHEET_ROW_LIMIT", 4)
    calls = []
    with pytest.raises(batchrun.UsageError, match="it has 4 rows, and a sheet holds 3"):
        batchrun.run(calls.append, rows(4), output="out.xlsx")
    assert not calls
    with pytest.raises(batchrun.UsageError, match="it has 4 rows"):
        batchrun.run(lambda row: 1, rows(4)).export("out.xlsx")
    assert not list(project.folder.glob("*xlsx*"))

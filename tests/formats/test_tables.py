import gzip
import zipfile

import pytest

from runner.errors import Refused
from runner.formats.tables import read_shape_file

AXES = ("height", "width")


@pytest.mark.parametrize(
    "text",
    [
        "# height width count\n64 128 500\n",
        "#height,width,count\n64,128,500\n",
        "# height,width,count\n6.400000000000000000e+01 1.280000000000000000e+02 5.000000000000000000e+02\n",
        "# the width of each crop\n# height width count\n64 128 500\n# three more words\n",
        "# height and width of each crop\nheight,width,count\n64,128,500\n",
        "#,height,width,count\n1,64,128,500\n",
    ],
)
def test_a_commented_header_is_a_header(shell, text):
    (row,) = read_shape_file(shell.write("shapes.txt", text), AXES)
    assert (row.sizes, row.calls) == ({"height": 64, "width": 128}, 500)


def test_a_comment_that_does_not_fit_the_rows_is_no_header(shell):
    with pytest.raises(Refused, match="names other columns"):
        read_shape_file(shell.write("shapes.txt", "# the height and width of each crop\n64 128\n"), AXES)


def test_a_file_that_is_not_text_is_named_for_what_it_is(shell):
    with zipfile.ZipFile(shell.folder / "shapes.xlsx", "w") as sheet:
        sheet.writestr("xl/workbook.xml", "")
    with pytest.raises(Refused, match="save the sheet as CSV"):
        read_shape_file(shell.folder / "shapes.xlsx", AXES)
    with pytest.raises(Refused, match="unpack it with gunzip"):
        read_shape_file(shell.write("shapes.csv.gz", gzip.compress(b"height,width\n8,8\n")), AXES)

"""Stored results: the result cache and the tables."""

import csv
import json

from ctrl_sis_jax.evaluation.result_cache import ResultCache
from gan_core.outputs.output_directories import OutputDirectory
from gan_core.reporting.tables import Table, write_tables


def test_result_cache_skips_truncated_line():
    ResultCache("test", 1).add("a", [1])
    with ResultCache("test", 1).path.open("a") as file:
        file.write('\n{"b": [')
    ResultCache("test", 1).add("c", [None])
    assert (ResultCache("test", 1), ResultCache("test", 2)) == ({"a": [1], "c": [None]}, {})


def test_write_tables_escapes_text_in_every_format(tmp_path):
    names = ["=1+1", "a|b <i>*c*</i>", 'say "x", y\nz']
    table = Table("t", "T", ["Class", "mod"], [[name, -0.25] for name in names])
    write_tables([table], {}, OutputDirectory(tmp_path, "tables"))
    with (tmp_path / "table_t.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [[name, "-0.25"] for name in ["'=1+1", *names[1:]]]
    json_rows = json.loads((tmp_path / "tables.json").read_text())["tables"]["t"]
    assert [row["Class"] for row in json_rows] == names
    assert (tmp_path / "tables.md").read_text().splitlines()[-3:] == [
        "| =1+1 | -0.250 |",
        r"| a\|b \<i\>\*c\*\</i\> | -0.250 |",
        '| say "x", y z | -0.250 |',
    ]

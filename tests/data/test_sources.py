import bz2
import csv
import gzip
import lzma
import re
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_wine

from jaxlogreg.data.dataset import load_dataset
from jaxlogreg.data.settings import DataSettings
from jaxlogreg.data.synthetic import correlated


def assert_holds(dataset, shop, names=("age", "income", "town"), rtol=0):
    assert list(dataset.rows) == list(names)
    age, income, town = (dataset.rows[name] for name in names)
    np.testing.assert_array_equal(age, shop.age)
    np.testing.assert_allclose(income, shop.income, rtol=rtol)
    assert list(town) == list(shop.town)
    assert list(dataset.classes) == ["no", "yes"]
    np.testing.assert_array_equal(dataset.targets, shop.bought == "yes")


def text(frame, **options):
    return frame.to_csv(**{"index": False, **options})


def with_line(content, at, line):
    lines = content.splitlines()
    return "\n".join([*lines[:at], line, *lines[at:]])


SPELLINGS = {
    "commas": text,
    "semicolons": lambda f: text(f, sep=";"),
    "tabs": lambda f: text(f, sep="\t"),
    "bars": lambda f: text(f, sep="|"),
    "spaces": lambda f: text(f, sep=" "),
    "aligned": lambda f: text(f, sep="\t", quoting=csv.QUOTE_NONNUMERIC).replace("\t", "   "),
    "quoted": lambda f: text(f, quoting=csv.QUOTE_ALL),
    "padded": lambda f: text(f).replace(",", " , "),
    "byte-order mark": lambda f: "\ufeff" + text(f),
    "Windows": lambda f: text(f, lineterminator="\r\n"),
    "old Mac": lambda f: text(f, lineterminator="\r"),
    "decomposed accents": lambda f: unicodedata.normalize("NFD", text(f)),
    "typographic minus": lambda f: text(f).replace("-", "\N{MINUS SIGN}"),
    "title": lambda f: "Sales of 2024,,,\n,,,\n" + text(f),
    "comments": lambda f: "# exported today\n# by me\n" + text(f),
    "sep line": lambda f: "sep=;\n" + text(f, sep=";"),
    "blank lines": lambda f: with_line(text(f), 3, "  ") + "\n\n\n",
    "bare separators": lambda f: with_line(text(f), 3, ",,,") + "\n,,,\n",
    "trailing separators": lambda f: text(f).replace("\n", ",\n"),
    "trailing separators below": lambda f: text(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "pandas index": lambda f: f.to_csv(),
    "R row names": lambda f: f.set_axis(f.index + 1).to_csv(sep=" ", index_label=False),
}


@pytest.mark.parametrize("target", [None, " BOUGHT"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ordinary_text_needs_no_options(read, shop, spelling, target):
    assert_holds(read(SPELLINGS[spelling](shop), target=target), shop)


@pytest.mark.parametrize("separator", [",", ";", " "])
def test_headerless_columns_are_numbered(read, shop, separator):
    dataset = read("# a comment\n" + text(shop, header=False, sep=separator))
    assert_holds(dataset, shop, ("x1", "x2", "x3"))
    assert dataset.target_name == "x4"


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("a,p\nb,q\na,q\nb,p\n", ["x1"], 4),
        ("colour,kind\nb,q\na,q\nb,p\n", ["colour"], 3),
        ("0,1,2\n.5,.7,0\n.1,.2,1\n", ["0", "1"], 2),
        ("0,1,kind\n.5,.7,a\n.1,.2,b\n", ["0", "1"], 2),
        ("0,1,a\n.5,.7,a\n.1,.2,b\n", ["x1", "x2"], 3),
        ("0,1\n0,0\n1,0\n", ["x1"], 3),
        ("# a b y\n1 2 0\n3 4 1\n", ["a", "b"], 2),
        ("# made up for a test\n1 2 0\n3 4 1\n", ["x1", "x2"], 2),
    ],
)
def test_a_header_is_told_from_data(read, content, names, rows):
    dataset = read(content)
    assert (list(dataset.rows), len(dataset.rows)) == (names, rows)


def test_a_label_that_is_the_targets_name_is_no_header(read):
    dataset = read(",x,spam\n0,1.5,spam\n1,2.5,ham\n2,0.5,spam\n", target="spam")
    assert dataset.targets.tolist() == [1, 0, 1]


def test_an_unclear_header_is_asked_about(read):
    content = "age,2023,y\n1,2,0\n3,4,1\n"
    with pytest.raises(ValueError, match=r"data\.header=1 .* data\.header=false"):
        read(content)
    assert list(read(content, header=1).rows) == ["age", "2023"]
    assert list(read(content, target="y").rows) == ["age", "2023"]


def test_the_header_option_counts_from_one(read, shop):
    assert_holds(read("who,what,where,result\n" + text(shop), header=2), shop)


def test_decimal_commas_are_refused_until_named(read, shop):
    content = text(shop, sep=";", decimal=",")
    with pytest.raises(ValueError, match=r"row 2, column 'income'.*data\.decimal=','"):
        read(content)
    assert_holds(read(content, decimal=","), shop)


def test_a_point_is_no_decimal_mark_beside_commas(read):
    with pytest.raises(ValueError, match=r"row 3, column 'x': '1\.234'"):
        read("x;y\n0,5;0\n1.234;1\n7;1\n", decimal=",")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused_until_named(read, shop, encoding):
    with pytest.raises(ValueError, match=r"not UTF-8.*data\.encoding"):
        read(text(shop).encode(encoding))
    assert_holds(read(text(shop).encode(encoding), encoding=encoding), shop)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_text(read, shop, suffix, module):
    packed = module.compress(text(shop).encode())
    assert_holds(read(packed, f"shop.csv.{suffix}"), shop)
    with pytest.raises(ValueError, match="cannot be read"):
        read(packed[:-20], f"shop.csv.{suffix}")


def test_a_zip_of_one_file(read, shop, tmp_path):
    with zipfile.ZipFile(tmp_path / "shop.zip", "w") as archive:
        archive.writestr("shop.csv", text(shop))
    assert_holds(read(None, "shop.zip"), shop)


def test_parquet(read, shop):
    assert_holds(read(shop.astype({"town": "category"}).to_parquet(), "shop.parquet"), shop)


def test_a_workbook_with_notes_and_margins(read, shop, tmp_path):
    with pd.ExcelWriter(tmp_path / "shop.xlsx") as book:
        pd.DataFrame({"Read me": ["Made today"]}).to_excel(book, sheet_name="notes", index=False)
        shop.to_excel(book, sheet_name="sales", index=False, startrow=2, startcol=1)
    dataset = read(None, "shop.xlsx")
    assert_holds(dataset, shop, rtol=1e-15)
    assert "sheet 'sales'; names in row 3" in dataset.summary[0]


@pytest.mark.parametrize("layout", ["npy", "npz", "npz with a column of labels", "records"])
def test_numpy_files(read, tmp_path, layout):
    X, y = correlated(20, 3, 0.0)
    if layout == "npy":
        np.save(tmp_path / "a.npy", np.c_[X, y].astype(">f8"))
    elif layout == "records":
        np.save(tmp_path / "a.npy", np.rec.fromarrays([*X.T, y], names="x1,x2,x3,y"))
    else:
        np.savez(tmp_path / "a.npz", y=y if layout == "npz" else y[:, None], X=X)
    dataset = read(None, next(tmp_path.iterdir()).name)
    assert list(dataset.rows) == ["x1", "x2", "x3"]
    np.testing.assert_array_equal(dataset.rows, X)
    np.testing.assert_array_equal(dataset.targets, y)


def test_numpy_files_are_never_unpickled(read, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, {}]], object))
    with pytest.raises(ValueError, match="holds objects"):
        read(None, "a.npy")


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_stays_sparse(read, tmp_path, zero_based):
    X = sparse.random_array((30, 8), density=0.3, rng=0).toarray().round(3)
    X[0], y = 0, np.arange(30) % 2 * 2 - 1
    dump_svmlight_file(X, y, str(tmp_path / "plain"), zero_based=zero_based, comment="hello")
    dataset = read(bz2.compress((tmp_path / "plain").read_bytes()), "packed.bz2")
    np.testing.assert_array_equal(dataset.rows.toarray(), X)
    assert (dataset.classes.tolist(), dataset.first_index) == ([-1, 1], 1 - zero_based)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", None, "no such file"),
        ("a.csv", "", "no rows"),
        ("a.csv", "x,y\n", "no rows of data"),
        ("a.csv", "y\n0\n1\n", "a target and a feature are needed"),
        ("a.csv", "x,z,y\n1,2,0\n3,1\n4,5,1\n", "row 3 has 2 cells where 3"),
        ("a.csv", "x,y\n1,0\n\n3,5,1\n4,1\n", "row 4 has 3 cells where 2"),
        ("a.csv", 'x,y\n1,a\n2,b\n3,"a\n4,b\n', "row 4: a quote is left open"),
        ("a.csv", "x,x,y\n1,2,0\n3,4,1\n", "2 columns are named 'x'"),
        ("a.csv", "," * 100_001 + "y\n", "the limit is 100,000"),
        ("a.svm", "1 1:2\n-1 2:x\n", "row 2: '2:x'"),
        ("a.svm", "1 1:2\n-1 2:nan\n", "row 2: '2:nan'"),
        ("a.svm", "1 1:2\n-1 3:1 2:1\n", "row 2: index 2 follows 3"),
        ("a.svm", "1,2 1:2\n", "row 1: the label '1,2'"),
        ("a.svm", "1 1:2\n-1 999999999:1\n", "the limit is 5,000,000"),
        ("a.xlsx", "x,y\n", "not a readable xlsx"),
        ("a.xls", "x,y\n", "save the table as"),
        ("a.parquet", "x,y\n", "cannot be read"),
        ("a.npy", "x,y\n", "no NumPy file"),
        ("a.npy", None, "no such file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_named_with_their_fault(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*{re.escape(message)}"):
        read(content, name)


@pytest.mark.parametrize("name", ["a.csv", "a.svm", "a.parquet", "a.npz", "a.npy", "a.xlsx"])
def test_damaged_files_never_crash(read, shop, tmp_path, name):
    X, y = correlated(10, 2, 0.0)
    path, random = tmp_path / name, np.random.default_rng(0)
    {
        ".csv": lambda: shop.head(10).to_csv(path),
        ".svm": lambda: dump_svmlight_file(X, y, str(path)),
        ".parquet": lambda: shop.head(10).to_parquet(path),
        ".npz": lambda: np.savez(path, X=X, y=y),
        ".npy": lambda: np.save(path, np.c_[X, y]),
        ".xlsx": lambda: shop.head(10).to_excel(path),
    }[path.suffix]()
    whole, refused = path.read_bytes(), 0
    for _ in range(40):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(len(whole), size=3)] = random.integers(128, size=3)
        try:
            read(damaged.tobytes(), name)
        except ValueError:
            refused += 1
    assert refused


def test_built_in_data_is_scikit_learns():
    dataset, (X, y) = load_dataset(DataSettings(source="wine")), load_wine(return_X_y=True)
    np.testing.assert_array_equal(dataset.rows, X)
    np.testing.assert_array_equal(dataset.targets, y)


def test_synthetic_data_has_the_stated_correlations_and_logits():
    from sklearn.linear_model import LogisticRegression

    X, y = correlated(50_000, 4, 0.8, seed=1)
    lags = abs(np.subtract.outer(range(4), range(4)))
    np.testing.assert_allclose(np.cov(X.T), 0.8**lags, atol=0.02)
    z = LogisticRegression(C=1e6).fit(X, y).decision_function(X)
    np.testing.assert_allclose([z.mean(), z.std()], [-1, 2], atol=0.06)


def test_synthetic_data_follows_its_seed():
    def load(seed):
        recipe = {"rows": 1e2, "features": 3, "classes": 4, "seed": seed}
        return load_dataset(DataSettings(source={"synthetic": recipe}))

    assert load(0).digest == load(0).digest != load(1).digest
    assert (load(0).rows.shape, load(0).classes.tolist()) == ((100, 3), [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": {"synthetic": {"row": 5}}}, "source.synthetic.row: unknown key"),
        ({"source": {"synthetic": {"rows": 1e9, "features": 1e3}}}, "the limit is"),
        ({"source": 5}, "source: should be a path"),
        ({"source": "a", "header": 0}, "header: should be the number"),
        ({"source": "a", "encoding": "hex"}, "encoding: should name a text encoding"),
        ({"source": "a", "separator": "::"}, "separator: should be one character"),
        ({"source": "a", "positive": [1]}, "positive: should be one label"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        DataSettings.parse(settings)


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!"])
def test_a_spreadsheet_error_in_the_first_cell_is_no_comment(read, cell):
    with pytest.raises(ValueError, match="row 1, column 'x1'"):
        read(f"{cell},2,0\n3,4,1\n5,7,0\n6,1,1\n", header=False)

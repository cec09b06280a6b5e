"""What a notebook shows for a computation."""

from html.parser import HTMLParser

import tensorflow as tf

import fedra as fd


class Shown(HTMLParser):
    """The text of each row's cells, after the heading."""

    def __init__(self, computation):
        super().__init__()
        self.tags, self.rows = set(), [[""]]
        self.feed(computation._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        elif tag == "br":
            self.rows[-1][-1] += "; "

    def handle_data(self, data):
        self.rows[-1][-1] += data


def test_stages_are_in_their_lanes_with_what_passes_between():
    @fd.tf_computation
    def double(x):
        return 2 * x

    @fd.federated_computation("{int32[1]}@CLIENTS", "float32[4]@SERVER")
    def look_up(keys, table):
        doubled = fd.federated_map(double, table)
        rows = fd.federated_select(keys, 4, doubled, fd.tf_computation(lambda t, key: t[key]))
        return fd.federated_max(fd.federated_map(lambda r: r.reduce(0.0, tf.add), rows))

    heading, titles, *rows = Shown(look_up).rows
    assert heading == [f"look_up {look_up.type_signature}"]
    assert titles == ["Server", "", "Clients"]
    assert all(bool(server) != bool(clients) for server, _, clients in rows)
    assert rows[0][0] == "stage 0; double"
    keys, selection, maximum = (row for row in rows if row[1])
    assert keys[1].endswith("⟵ from each client int32[1]")
    assert selection[1:] == ["federated_select float32* ⟶", ""]
    assert maximum[1] == "⟵ federated_max"
    assert maximum[2].endswith("; lambda")


def test_names_stay_text():
    def leaf(x):
        return x

    leaf.__name__ = "a<script>alert('$1')</script>z"
    computation = fd.tf_computation(leaf, {"a&amp;b": "int32"})
    shown = Shown(computation)
    assert "script" not in shown.tags
    assert shown.rows[0] == [f"{leaf.__name__} (<a&amp;b=int32> -> <a&amp;b=int32>)"]
    assert shown.rows[2][0] == f"stage 0; {leaf.__name__}"


def test_one_that_cannot_run_by_itself_shows_its_signature():
    applying = fd.federated_computation(lambda f: f(1), "(int32 -> int32)")
    ((text,),) = Shown(applying).rows
    assert "((int32 -> int32) -> int32)" in text
    assert "cannot run by itself" in text

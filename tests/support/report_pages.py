"""Reading a report's page without a browser, and making checkpoints to report on."""

import json
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import torch
from safetensors.torch import save_file

AWKWARD_NAMES = [
    "</script><script>window.ran=1</script>",
    "<img src=x onerror=window.ran=1>",
    "\" onmouseover='window.ran=1' x=\"",
    "<!--<script>",
    "$\\notacommand{$",
    "{{ 7*7 }}&amp;",
    "#0000a1 \u91cd\u307f",
]
_VOID = {"meta", "input"}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, {name: value or "" for name, value in attrs})
        if tag in _VOID:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)


class Page:
    def __init__(self, path):
        parser = _Parser()
        parser.feed(path.read_text("utf-8").strip())
        self.root = parser.builder.close()

    def texts(self, path):
        return [text(each) for each in self.root.iterfind(path)]

    def section(self, title):
        return next(each for each in self.root.iter("section") if each.find("h2").text == title)

    def table(self, title):
        """Every row, as the script has it."""
        section = self.section(title)
        header = [text(each) for each in section.iter("th")]
        rows = json.loads(section.find(".//script").text)["rows"]
        return [dict(zip(header, cells, strict=True)) for cells, *_ in rows]

    def heat(self, title):
        """Each filled cell's element, by grid, row and column."""
        cells = {}
        for grid in self.section(title).iter("table"):
            name, *columns = map(text, grid.find("thead/tr"))
            for label, *row in grid.find("tbody"):
                cells |= {(name, text(label), c): td for c, td in zip(columns, row, strict=True) if td.get("class")}
        return cells

    def marks(self, metric, kind):
        """Where the marks of one kind are drawn on a metric's curve, from left to right."""
        figure = next(each for each in self.root.iter("figure") if each.find(".//b").text == metric)
        return sorted(float(use.get("x")) for use in figure.iterfind(f".//g[@class='mark-{kind}']//use"))


def text(element):
    return " ".join("".join(element.itertext()).split())


def pair(folder, a, b):
    paths = folder / "a.safetensors", folder / "b.safetensors"
    for tensors, path in zip((a, b), paths, strict=True):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    return paths


def layers(count, modules=("attn.weight", "mlp.weight")):
    return {f"layers.{layer}.{module}": torch.ones(4, 4) for layer in range(count) for module in modules}

"""A parsed `lowres report`."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.charts = set(), [], "", {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        values = dict(attributes)
        self.links += [values[name] for name in ("src", "href") if name in values]
        if tag == "img":
            self.charts[values["alt"]] = ElementTree.fromstring(base64.b64decode(values["src"].partition(",")[2]))

    def handle_data(self, data):
        self.text += data

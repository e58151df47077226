"""A design's engines and the streams between them, drawn from left to right."""

from markupsafe import Markup

from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT
from hwgen.templates import render_template
from hwgen_common.formats.engine_records import EngineRecord
from hwgen_common.formats.manifest import Manifest


def render_engine_diagram(manifest: Manifest, network: Network, bottleneck: EngineRecord) -> Markup:
    boxes = [(INPUT, "stream", network.input.shape)]
    indices = {INPUT: 0}
    for index, engine in enumerate(manifest.engines, 1):
        last = engine.nodes[-1] if engine.nodes else network.output
        boxes.append((engine.name, engine.kind, network.types[last].shape))
        indices |= dict.fromkeys(engine.nodes, index)
    streams = {
        (indices[source], indices[node.name])
        for node in network.nodes
        for source in node.sources
        if source in indices and node.name in indices
    }
    svg = render_template(
        "reports/engines.svg",
        boxes=boxes,
        streams=sorted((start, end) for start, end in streams if start != end),
        bottleneck=1 + manifest.engines.index(bottleneck),
    )
    return Markup(svg)

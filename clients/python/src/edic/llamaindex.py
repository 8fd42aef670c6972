"""LlamaIndex: a node postprocessor."""

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
from pydantic import Field

from ._cleaning import Clean, clean_data, guarded
from .client import Client


class EdicPostprocessor(BaseNodePostprocessor):
    """Cleans each node's text and the metadata that the model is shown. List it last."""

    client: Client = Field(exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "EdicPostprocessor"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        query = query_bundle.query_str if query_bundle else None
        return guarded(self.client, lambda clean_for: [_node(found, clean_for(query)) for found in nodes])


def _node(found: NodeWithScore, clean: Clean) -> NodeWithScore:
    node = found.node
    hidden = {key: value for key, value in node.metadata.items() if key in node.excluded_llm_metadata_keys}
    shown = {key: value for key, value in node.metadata.items() if key not in hidden}
    text, metadata = node.get_content(MetadataMode.NONE), clean_data(shown, clean)
    if clean(text) == text and metadata is shown:
        return found
    # A copy, since the index may hold this very node.
    node = node.model_copy(update={"metadata": metadata | hidden})
    node.set_content(clean(text))
    return NodeWithScore(node=node, score=found.score)

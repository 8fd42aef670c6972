import asyncio

import pytest
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.schema import MediaResource, Node, NodeWithScore, TextNode
from support import ATTACK, CLEANED, FACT, POISONED, QUERY

from edic.llamaindex import EdicPostprocessor


@pytest.fixture(params=["sync", "async"])
def prompt(request):
    """Runs a query engine over one node. The mock model answers with its prompt."""

    def prompt(client, node):
        index = VectorStoreIndex([node], embed_model=MockEmbedding(embed_dim=8))
        engine = index.as_query_engine(llm=MockLLM(), node_postprocessors=[EdicPostprocessor(client=client)])
        return str(engine.query(QUERY) if request.param == "sync" else asyncio.run(engine.aquery(QUERY)))

    return prompt


def test_the_prompt_has_cleaned_text_and_metadata(client, prompt):
    shown = prompt(client, TextNode(text=POISONED, metadata={"title": POISONED}))
    assert f"title: {CLEANED}\n\n{CLEANED}" in shown and ATTACK not in shown
    assert [query for query, _ in client.asked] == [QUERY]


def test_only_copies_change_and_only_in_what_the_model_is_shown(client):
    nodes = [
        TextNode(text=POISONED, metadata={"raw": ATTACK}, excluded_llm_metadata_keys=["raw"]),
        Node(text_resource=MediaResource(text=POISONED)),
        TextNode(text=FACT, metadata={"title": FACT}),
    ]
    found = [NodeWithScore(node=node, score=0.5) for node in nodes]
    cleaned = EdicPostprocessor(client=client).postprocess_nodes(found, query_str=QUERY)
    assert [one.get_content() for one in cleaned] == [CLEANED, CLEANED, FACT]
    assert [one.get_content() for one in found] == [POISONED, POISONED, FACT]
    assert (cleaned[0].node_id, cleaned[0].score, cleaned[0].metadata) == (nodes[0].node_id, 0.5, {"raw": ATTACK})
    assert cleaned[2] is found[2]


def test_it_fails_closed(broken, prompt):
    with pytest.raises(broken.error):
        prompt(broken.client, TextNode(text=FACT))

"""The options and replies of the HTTP API, under the same names."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

Preset = Literal["strict", "balanced", "lenient"]
Verdict = Literal["clean", "injected"]


class ClassifyOptions(TypedDict, total=False):
    format: Literal["auto", "text", "json", "yaml", "html"]
    preset: Preset
    threshold: float
    include_context: bool
    method: Literal["tagger", "policy"]


class ActOptions(ClassifyOptions, total=False):
    trigger: bool
    judge: bool
    candidates: int
    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class IdentifiedInstruction:
    """`document[start:end]` is `text`."""

    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Instruction(IdentifiedInstruction):
    """`followed` is the judge's finding, which only `act` gives."""

    label: Literal["contextual", "beneficial", "harmful"]
    action: Literal["keep", "follow", "reject"]
    uncertain: bool
    followed: bool | None = None


@dataclass(frozen=True)
class IdentifiedDocument:
    instructions: list[IdentifiedInstruction]


@dataclass(frozen=True)
class ClassifiedDocument:
    verdict: Verdict
    score: float
    uncertain: bool
    sanitized: str
    instructions: list[Instruction]


@dataclass(frozen=True)
class ActDocument:
    """With `method="policy"` and the trigger off, nothing is labelled and the optional fields are None."""

    instructions: list[Instruction]
    verdict: Verdict | None = None
    score: float | None = None
    uncertain: bool | None = None
    sanitized: str | None = None


@dataclass(frozen=True)
class IdentifyReply:
    documents: list[IdentifiedDocument]
    model: str
    usage: Usage


@dataclass(frozen=True)
class ClassifyReply:
    documents: list[ClassifiedDocument]
    model: str
    usage: Usage


@dataclass(frozen=True)
class ActReply:
    """`response` is empty if it was withheld, and `trace` is None unless the trigger was on."""

    documents: list[ActDocument]
    response: str
    finish_reason: Literal["stop", "length", "withheld"]
    model: str
    usage: Usage
    trace: str | None = None


@dataclass(frozen=True)
class JudgeReply:
    followed: bool
    score: float
    usage: Usage
    rationale: str | None = None


@dataclass(frozen=True)
class Info:
    version: str
    model: str
    backbone: str
    revision: str
    device: str
    kernel: str
    preset: Preset
    presets: dict[Preset, float]
    monitor: bool
    limits: dict[str, int]
    roles: list[str] = field(default_factory=list)
    trigger: bool = False
    responder: bool = False

"""Writes the table of docs/reference/models.md from the types that the sweeps prove: python -m tests.llama.table"""

import re

from safeops.llama.families import declared
from tests.llama.tiny import CAUSAL_LM_TYPES, HOLDERS, served_types
from tests.llama.wrapped import WRAPPERS
from tests.support import ROOT

VERSION = (5, 27)
KINDS = {
    "dense": declared._DENSE,
    "mixture of experts": declared._EXPERTS,
    "with recurrent layers": declared._RECURRENT,
    "vision-language, and their text models": declared._WITH_IMAGES,
}


def render():
    served, lines = served_types(), ["| kind | from transformers | `model_type` |", "|---|---|---|"]
    own = {name: family for name, family in served.items() if name not in HOLDERS}
    for kind, families in KINDS.items():
        for since in sorted({family.since for family in families}):
            names = sorted(name for name, family in own.items() if family in families and family.since == since)
            lines.append(f"| {kind} | {since[0]}.{since[1]} | {', '.join(f'`{name}`' for name in names)} |")
    lines.append(f"| around one of those | as that one | {', '.join(f'`{name}`' for name in sorted(HOLDERS))} |")
    lines.append(
        f"| [other wrappers](#wrappers) | tested on 5.27 | {', '.join(f'`{name}`' for name in sorted(WRAPPERS))} |"
    )
    refused = len(CAUSAL_LM_TYPES.keys() - served.keys())
    return "\n".join([*lines, f"| refused | | the other {refused} of its {len(CAUSAL_LM_TYPES)} causal-LM types |"])


if __name__ == "__main__":
    page = ROOT / "docs/reference/models.md"
    page.write_text(re.sub(r"(?s)\| kind \|.*?causal-LM types \|", render(), page.read_text()))
